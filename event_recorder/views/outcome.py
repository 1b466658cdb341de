"""How a recording ended, and which of its exceptions were failures."""

import re
from collections.abc import Sequence
from typing import Literal

from event_recorder.views.runs import engine_runs, main_runs, run_calls, runs_by_key, trainers
from event_recorder.views.tables import Row, Tables, main_process, view

#: An `EXCEPTION_RAISED` handler took it; it was Ctrl-C or `sys.exit(0)`; the program caught it; or none of these.
Fate = Literal["swallowed", "requested", "caught", "failure"]

_COLLECTIVE_FRAME = re.compile(r"distributed_c10d|third_party.gloo|gloo.transport|NCCL|ProcessGroup")


@view
def errors(tables: Tables, *fates: Fate) -> list[Row]:
    """The rows of `errors`, each with its `fate`: all of them, or those with one of these."""
    rows = tables.rows("errors")
    escaped = [error for error in rows if not error.swallowed]
    for error in rows:
        error.fate = _fate(tables, error, is_last=bool(escaped) and error is escaped[-1])
    return [error for error in rows if not fates or error.fate in fates]


def is_on_request(error: Row) -> bool:
    """Ctrl-C, or `sys.exit` with a status of success."""
    return error.type == "KeyboardInterrupt" or (error.type == "SystemExit" and error.message in ("", "0", "None"))


def is_from_collective(error: Row) -> bool:
    return _COLLECTIVE_FRAME.search(error.traceback or "") is not None


def _fate(tables: Tables, error: Row, is_last: bool) -> Fate:
    if error.swallowed:
        return "swallowed"
    if is_on_request(error):
        return "requested"
    return "failure" if _is_failure(tables, error, is_last) else "caught"


def _is_failure(tables: Tables, error: Row, is_last: bool) -> bool:
    manifest = tables.manifest
    if error.number in manifest.uncaught:
        return True
    if tables.process.state == "alive":
        return False
    if manifest.exit_status >= 0:  # `mp.spawn` and Hydra catch an exception, print it and exit with an error
        return manifest.exit_status > 0 and is_last
    return not _went_on(tables, error)


def _went_on(tables: Tables, error: Row) -> bool:
    """Whether the work was done after all: the outer run went on, or the work was run again."""
    failed = runs_by_key(tables).get((error.engine_id, error.engine_run))
    if failed is None or failed.end is None:
        return False
    for other in engine_runs(tables):
        ends_well_later = other.end is not None and other.end.seq > error.seq and other.outcome != "raised"
        does_the_work = other.engine_id in trainers(tables) or failed.engine_id not in trainers(tables)
        if ends_well_later and does_the_work and other.steps:
            return True
    return False


def ended_with_unknown_exception(tables: Tables) -> bool:
    """The first release did not record an exception that was raised outside any engine."""
    return tables.manifest.ended == "exception" and all(error.swallowed for error in errors(tables))


def outcome(processes: Sequence[Tables]) -> str:
    """`running`, `killed`, `failed`, `unfinished`, `no run`, or how the last training ended."""
    states = [tables.process.state for tables in processes]
    if "alive" in states:
        return "running"
    calls = [row for tables in processes for row in run_calls(tables) if row.parent_seq is None]
    last: str = max(reversed(calls), key=lambda row: row.timestamp).action if calls else "no run"
    if "dead" in states and (last == "start" or len(states) > 1):
        return "killed"
    if any(errors(tables, "failure") or ended_with_unknown_exception(tables) for tables in processes):
        return "failed"
    trained = main_runs(main_process(processes))
    if last == "completed" and trained:  # an evaluation may follow a training that was stopped early
        last = trained[-1].outermost.outcome
    return {"start": "unfinished", "raised": "interrupted"}.get(last, last)
