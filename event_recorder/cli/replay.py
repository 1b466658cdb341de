"""`event-recorder replay`: choose a saved incident, and launch the script with a plan that leads to it."""

import json
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from event_recorder.cli.launcher import launch
from event_recorder.cli.output import print_result
from event_recorder.errors import RecorderError, SettingError, say, warn
from event_recorder.recording import Recording, load
from event_recorder.reports import replay as report
from event_recorder.storage.backups import Backups, Outputs
from event_recorder.storage.saved import Plan, Result, SavedIncident
from event_recorder.text import listing
from event_recorder.views.incidents import Incident, incidents, saving_command
from event_recorder.views.runs import EngineRun, engine_names
from event_recorder.views.tables import Tables, each_process, view

_STDERR = 2
#: A script may write files this long before its recording begins.
_SET_UP_NS = 60 * 10**9
#: A spike may be the effect of one that came up to so many steps before.
_AFTERMATH_STEPS = 8


def run_replay(args: Namespace) -> int:
    """0 if the step reproduced, and 1 if it did not."""
    if not args.program:
        raise SettingError("give the command that trained, as in: event-recorder replay -- python train.py")
    recording = load(args.path, attempt=args.attempt)
    tables, incident, saved = _choose(recording, args.engine, args.iteration)
    if saved.refusal:
        raise RecorderError(f"iteration {saved.iteration} of {saved.engine} cannot be replayed: {saved.refusal}")
    with tempfile.TemporaryDirectory(prefix="event-recorder-") as scratch:
        folder = Path(scratch)
        say(
            f"replaying iteration {saved.iteration} of {saved.engine}, where {incident}. "
            "The script's own set-up runs again, with its savers disarmed"
        )
        with _keeping_files(tables, folder):
            result = _launch(args, _plan(tables, incident, saved, args.pdb), folder)
        if args.pdb:
            return 0
        processes = each_process(Recording(folder / "replay"))
        replayed = next(process for process in processes if process.manifest.process == result.process)
        summary = report.summarise(saved, tables, replayed, result)
    print_result(args, summary, report.describe(summary))
    return int(not summary["reproduced"])


def _choose(recording: Recording, engine: str | None, iteration: int | None) -> tuple[Tables, Incident, SavedIncident]:
    """The worst of those that fit, or the one that led to it. Among equals the earliest is the cause."""
    processes = each_process(recording)
    found = [(tables, one, one.saved) for tables in processes for one in incidents(tables) if one.saved]
    if not found and processes[0].manifest.settings.get("save") == "incidents" and not any(map(incidents, processes)):
        raise RecorderError("no step raised, turned non-finite or leapt; for other errors, see event-recorder check")
    if not found:
        command = saving_command(processes[0].manifest)
        raise RecorderError(f"no incident was saved in {recording.path}; this saves them: {command}")
    name = engine and engine.strip().lower()
    fitting = [
        each for each in found if name in (None, each[2].engine.lower()) and iteration in (None, each[2].iteration)
    ]
    if not fitting:
        steps = listing((f"iteration {saved.iteration} of {saved.engine}" for _, _, saved in found), 8)
        raise SettingError(f"that step was not saved; these were: {steps}")
    chosen = min(fitting, key=lambda each: (-each[1].size, each[1].at.timestamp))
    for earlier in sorted(fitting, key=lambda each: -each[1].at.seq):
        if _led_to(earlier[1], chosen[1]):
            chosen = earlier
    return chosen


def _led_to(cause: Incident, effect: Incident) -> bool:
    steps_between = effect.at.iteration - cause.at.iteration
    return cause.run is effect.run and effect.kind == "spike" and 0 < steps_between <= _AFTERMATH_STEPS


def _plan(tables: Tables, incident: Incident, saved: SavedIncident, debugs: bool) -> Plan:
    has_namesakes = list(engine_names(tables).values()).count(saved.engine) > 1
    return Plan(
        file=str(saved.path.resolve()),
        engine=saved.engine,
        engine_id=saved.engine_id if has_namesakes else None,
        callers=list(_callers(tables, incident.run)),
        passes=saved.passes,
        indices=saved.indices,
        is_in_order=bool(saved.indices) and saved.is_in_order,
        protected=[str(tables.reader.folder.path.resolve()), *map(str, _checkpoints(tables))],
        debugs=debugs,
    )


def _callers(tables: Tables, run: EngineRun) -> Iterator[list[str | None]]:
    """From the run outwards: each handler or step that it lay inside."""
    parent = run.start and run.start.parent_seq
    while parent is not None:
        handler = tables.first("handlers", seq=parent)
        step = tables.first("steps", seq=parent)
        if call := handler or step:
            yield [call.engine, call.handler if handler else None]
        row = call or tables.first("events", seq=parent) or tables.first("dataloader_calls", seq=parent)
        if row is None:
            return
        parent = row.parent_seq


@contextmanager
def _keeping_files(tables: Tables, scratch: Path) -> Iterator[None]:
    folders = [Path.cwd(), *(path.parent for path in _checkpoints(tables))]
    outputs = Outputs(folders, tables.manifest.started_ns - _SET_UP_NS, scratch)
    try:
        yield
    finally:
        Backups(scratch).put_back()
        kept = tables.reader.folder.path / "saved" / time.strftime("before_replay_%Y%m%d-%H%M%S")
        if lost := outputs.keep_what_is_lost(kept):
            warn(f"{listing(map(str, lost))} changed during the replay. What they held before is in {kept}")


@view
def _checkpoints(tables: Tables) -> list[Path]:
    files = tables.totals("checkpoints", ["folder", "file"])
    return [Path(row.folder, row.file) for row in files if row.folder and row.file]


def _launch(args: Namespace, plan: Plan, folder: Path) -> Result:
    (folder / "plan.json").write_text(json.dumps(asdict(plan)))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("IGNITE_DEV_DEBUG")}
    variables |= {
        "IGNITE_DEV_DEBUG": "1",
        "IGNITE_DEV_DEBUG_DIR": str(folder),
        "IGNITE_DEV_DEBUG_RUN": "replay",
        "IGNITE_DEV_DEBUG_EVERY": "1",
        "IGNITE_DEV_DEBUG_REPLAY": str(folder / "plan.json"),
    }
    ended = launch(args.program, variables, stdout=_STDERR if args.json else None)
    if not (folder / "result.json").exists():
        raise RecorderError(f"the script ended with status {ended.status} before it reached a step of {plan.engine}")
    result = Result(**json.loads((folder / "result.json").read_bytes()))
    if result.problem:
        raise RecorderError(result.problem)
    return result
