"""Handlers that run twice, or never."""

from collections.abc import Iterator

import numpy as np

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import BUILTIN_EVENTS, FETCH_EVENTS, ITERATION_EVENTS, Channel
from event_recorder.text import listing, plural, short_location
from event_recorder.views.tables import Row, grouped

#: Events that a healthy run need not fire.
_OCCASIONAL = (
    "EXCEPTION_RAISED",
    "TERMINATE",
    "TERMINATE_SINGLE_EPOCH",
    "INTERRUPT",
    "DATALOADER_STOP_ITERATION",
    "SAVED_CHECKPOINT",
)
_JOBS = {"save": "saves", "run": "runs an engine", "stop": "stops the run", "schedule": "sets the rate"}


def _namesakes(run: Evidence) -> Iterator[list[Row]]:
    """Handlers that were attached several times to one event, under one name and filter."""
    attached = (row for row in run.registrations if row.action == "attached")
    groups = grouped(attached, "target_engine_id", "event", "handler", "filter").values()
    return (group for group in groups if len(group) > 1)


def _repeats(run: Evidence, group: list[Row], suspects: list[Row], least: int) -> Iterator[Finding]:
    """A finding if one event called this many of the suspects and their originals."""
    row = suspects[0]
    numbers = {number for one in suspects for number in (one.handler_id, one.duplicate_of)}
    own = {"engine_id": row.target_engine_id, "event": row.event, "handler_id": numbers, "status": "ran"}
    calls = run.arrays("handlers", ["seq", "parent_seq"], **own)
    _, firsts, counts = np.unique(calls.parent_seq, return_index=True, return_counts=True)
    if counts.max(initial=0) >= least:
        places = listing(short_location(one.location or "?") for one in group)
        yield Finding.error(
            row.handler,
            f"{row.handler} runs up to {counts.max()} times for one {row.event}: it was attached {len(group)} times, "
            f"at {places}.",
            at=run.row_at("handlers", calls.seq[firsts[counts > 1][0]]),
            location=row.location,
            evidence={"calls_for_one_event": counts.max(), "attached": len(group)},
        )


_DUPLICATE_EFFECTS = ["scheduler-wrong-cadence", "early-stopping-misfire", "memory-growth"]
_DUPLICATE_HINT = (
    "Attach it once, outside any loop, or use the handle that add_event_handler returns as a context manager. In a "
    "notebook, make the engine in the cell that attaches its handlers."
)


@rule("duplicate-handler", explains=_DUPLICATE_EFFECTS, hint=_DUPLICATE_HINT)
def same_handler_is_attached_again(run: Evidence) -> Iterator[Finding]:
    """The same code with the same arguments runs twice for one event, as after a notebook's cell was run twice."""
    for group in _namesakes(run):
        numbers = {row.handler_id for row in group}
        if twins := [row for row in group if row.duplicate_of in numbers]:
            yield from _repeats(run, group, twins, 2)


@rule("duplicate-handler", explains=_DUPLICATE_EFFECTS, hint=_DUPLICATE_HINT)
def handlers_pile_up_during_the_run(run: Evidence, *, min_copies: int = 3) -> Iterator[Finding]:
    """One line attaches another handler again and again as the run goes, until `min_copies` run for one event."""
    for group in _namesakes(run):
        for rows in grouped((row for row in group if row.parent_seq is not None), "location").values():
            if len({row.root_iteration for row in rows}) >= min_copies:
                yield from _repeats(run, group, rows, min_copies)


@view
def _silent(run: Evidence) -> list[Row]:
    """The handlers that never ran in a finished run, with the times that they were `filtered`."""
    if run.outcomes - {"completed", "terminated"} or run.reader.gaps() or "skip" in run.manifest.settings:
        return []
    gone = {row.handler_id for row in run.handler_totals if row.status != "filtered"}
    gone |= {row.handler_id for row in run.registrations if row.action == "removed"}
    filtered = {(row.engine_id, row.event, row.handler_id): row.calls for row in run.handler_totals}
    return [
        Row(**vars(row), filtered=filtered.get((row.target_engine_id, row.event, row.handler_id), 0))
        for row in run.registrations
        if row.handler_id not in gone and row.event not in _OCCASIONAL
    ]


def _jobs(row: Row) -> set[str]:
    return set((row.roles or "").split()) & _JOBS.keys()


def _job_left_undone(run: Evidence, row: Row) -> str | None:
    """What the handler is for, if nothing else did that in a run that went to its end."""
    if run.outcomes != {"completed"}:
        return None
    ran = {total.handler_id for total in run.handler_totals if total.status == "ran"}
    done = {job for other in run.registrations if other.handler_id in ran for job in _jobs(other)}
    if run.has("checkpoints") and run.first("checkpoints", [], action="saved"):
        done.add("save")
    if run.evaluations:
        done.add("run")
    undone = sorted(_jobs(row) - done)
    return _JOBS[undone[0]] if undone else None


def _never_ran(run: Evidence, row: Row, is_fault: bool, reason: str) -> Finding:
    return Finding.of(
        "warning" if is_fault else "note",
        row.handler,
        f"{row.handler} on {row.event} never ran: {reason}.",
        at=Row(engine=run.engines.get(row.target_engine_id)),
        location=row.location,
        evidence={"filtered": row.filtered},
    )


def _runs_of(run: Evidence, row: Row) -> int:
    return sum(one.engine_id == row.target_engine_id for one in run.engine_runs)


def _counter_restarts(run: Evidence, row: Row) -> bool:
    return bool(row.filter_period and row.filtered >= row.filter_period and _runs_of(run, row) > 1)


@rule("handler-never-fires", hint="An evaluator's counters restart in each run, so filter on the trainer's event.")
def filter_counts_from_zero_in_each_run(run: Evidence) -> Iterator[Finding]:
    """Its filter waits for a count that no single run of the engine reaches, though all runs together do. It is a note
    for a handler of an iteration's event that neither saves, evaluates, stops nor schedules, such as a logger."""
    for row in _silent(run):
        if _counter_restarts(run, row):
            reason = (
                f"its filter ({row.filter}) said no {plural(row.filtered, 'time')}, as the engine's counters restarted "
                f"in each of its {_runs_of(run, row)} runs"
            )
            yield _never_ran(run, row, bool(_jobs(row)) or row.event not in ITERATION_EVENTS, reason)


@rule("handler-never-fires", tables="registrations.roles", hint="Check its event and filter against the run's length.")
def filter_never_lets_it_through(run: Evidence) -> Iterator[Finding]:
    """Its filter said no every time. That is a warning if the run went to its end and the filter is a `once`, or if the
    handler saves, evaluates, stops or schedules and nothing else did that. Otherwise it is a note."""
    for row in _silent(run):
        if row.filtered and not _counter_restarts(run, row):
            reason = f"its filter ({row.filter}) said no {plural(row.filtered, 'time')}"
            if job := _job_left_undone(run, row):
                reason += f", and nothing else {job}"
            is_missed_moment = row.filter_kind == "once" and run.outcomes == {"completed"}
            yield _never_ran(run, row, bool(job) or is_missed_moment, reason)


@rule("handler-never-fires", tables="registrations.roles", hint="Run that engine, or attach the handler to another.")
def engine_never_runs(run: Evidence) -> Iterator[Finding]:
    """It is attached to an engine that never ran. That is a warning if it saves, evaluates, stops or schedules and
    nothing else did that, and otherwise a note."""
    for row in _silent(run):
        if not _runs_of(run, row):
            job = _job_left_undone(run, row)
            if job or (not row.by_framework and "." not in row.handler):
                yield _never_ran(
                    run, row, bool(job), "its engine never ran" + (f", and nothing else {job}" if job else "")
                )


def _unreached(run: Evidence) -> Iterator[Row]:
    return (row for row in _silent(run) if not row.filtered and _runs_of(run, row))


@rule("handler-never-fires", hint="Attach it before the run. Without data, an engine fires no GET_BATCH events.")
def event_has_passed(run: Evidence) -> Iterator[Finding]:
    """One of Ignite's events was not fired after the handler was attached. It is a warning for `STARTED` and the
    `GET_BATCH` events, which a run cannot miss by stopping early."""
    for row in _unreached(run):
        if row.event in BUILTIN_EVENTS:
            is_fault = row.event in (*FETCH_EVENTS, "STARTED") and not row.by_framework
            yield _never_ran(run, row, is_fault, "the event was not fired after it was attached")


@rule(
    "handler-never-fires",
    needs=Channel.STATE,
    tables="registrations.by_framework",
    hint="Call engine.fire_event(event) where it happens.",
)
def custom_event_is_never_fired(run: Evidence) -> Iterator[Finding]:
    """No code of the step or of a handler fires its custom event. It is a note if some does and was not reached. A
    handler that a library or a base class of the engine attached is left out."""
    for row in _unreached(run):
        if row.event not in BUILTIN_EVENTS and not row.by_framework:
            fires = (
                one for one in run.accesses if one.access == "fire" and one.target_engine_id == row.target_engine_id
            )
            if any(one.key in (None, row.event) for one in fires):
                yield _never_ran(run, row, False, "the event was never fired")
            else:
                yield _never_ran(run, row, True, "neither the step nor a handler fires that event")
