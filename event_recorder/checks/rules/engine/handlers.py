"""Handlers that run twice, or never."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, view
from event_recorder.schema import ITERATION_EVENTS
from event_recorder.text import listing, plural, short_location
from event_recorder.views.weights import checkpoints

_JOBS = {"save": "saves", "run": "runs an engine", "stop": "stops the run", "schedule": "sets the rate"}
#: Events that every run fires that goes to its end. Without data, there are no fetches.
_REGULAR = ("STARTED", "EPOCH_STARTED", "ITERATION_STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "COMPLETED")
#: Events that a run cannot miss by stopping early.
_FIRST = ("STARTED", "GET_BATCH_STARTED", "GET_BATCH_COMPLETED")


@rule("duplicate-handler")
def handler_is_attached_again(run: Evidence, *, min_copies: int = 3) -> Iterator[Finding]:
    """The same code with the same arguments runs twice for one event, as after a notebook's cell was run twice. Or one
    line attaches a handler again and again as the run goes, until `min_copies` run for one event."""
    attached = (row for row in run.registrations if row.action == "attached")
    for group in grouped(attached, "target_engine_id", "event", "handler", "filter").values():
        numbers = {row.handler_id for row in group}
        if twins := [row for row in group if row.duplicate_of in numbers]:
            yield from _repeats(run, group, twins, 2)
        for rows in grouped((row for row in group if row.parent_seq is not None), "location").values():
            if len({row.root_iteration for row in rows}) >= min_copies:
                yield from _repeats(run, group, rows, min_copies)


def _repeats(run: Evidence, group: list[Row], suspects: list[Row], least: int) -> Iterator[Finding]:
    """A finding if one event called this many of the suspects and their originals."""
    row = suspects[0]
    numbers = {number for one in suspects for number in (one.handler_id, one.duplicate_of)}
    own = {"engine_id": row.target_engine_id, "event": row.event, "handler_id": numbers, "status": "ran"}
    calls = run.arrays("handlers", ["seq", "parent_seq"], **own)
    _, firsts, counts = np.unique(calls.parent_seq, return_index=True, return_counts=True)
    if counts.max(initial=0) >= least:
        message = (
            f"{row.handler} runs up to {counts.max()} times for one {row.event}: it was attached {len(group)} times, "
            f"at {listing(short_location(one.location or '?') for one in group)}."
        )
        at = run.row_at("handlers", calls.seq[firsts[counts > 1][0]])
        yield Finding.error(row.handler, message, at=at, location=row.location, evidence={"attached": len(group)})


@view
def _silent(run: Evidence) -> list[Row]:
    """The handlers that never ran in a finished run, with how often they were `filtered` in how many `runs`."""
    if run.outcomes - {"completed", "terminated"} or run.reader.gaps() or "skip" in run.manifest.settings:
        return []
    gone = {row.handler_id for row in run.handler_totals if row.status != "filtered"}
    gone |= {row.handler_id for row in run.registrations if row.action == "removed"}
    filtered = {(row.engine_id, row.event, row.handler_id): row.calls for row in run.handler_totals}
    runs = Counter(one.engine_id for one in run.engine_runs)
    silent = [Row(**vars(row)) for row in run.registrations if row.handler_id not in gone]
    for row in silent:
        row.filtered = filtered.get((row.target_engine_id, row.event, row.handler_id), 0)
        row.runs = runs[row.target_engine_id]
    # Its moment may have come before a resume.
    first_runs = {one.engine_id: one for one in reversed(run.engine_runs)}
    resumed = {engine_id for engine_id, one in first_runs.items() if one.first_iteration > 1}
    silent = [row for row in silent if not (row.target_engine_id in resumed and row.filter_kind in ("once", "before"))]
    return [row for row in silent if row.event in _REGULAR + _FIRST]


def _jobs(row: Row) -> set[str]:
    return set((row.roles or "").split()) & _JOBS.keys()


def _job_left_undone(run: Evidence, row: Row) -> str | None:
    """What the handler is for, if nothing else did that in a run that went to its end."""
    ran = {total.handler_id for total in run.handler_totals if total.status == "ran"}
    done = {job for other in run.registrations if other.handler_id in ran for job in _jobs(other)}
    if checkpoints(run, "saved"):
        done.add("save")
    if run.evaluations:
        done.add("run")
    return next((_JOBS[job] for job in sorted(_jobs(row) - done) if run.outcomes == {"completed"}), None)


def _never_ran(run: Evidence, row: Row, reason: str) -> Finding:
    at = Row(engine=run.engines.get(row.target_engine_id), location=row.location)
    return Finding.warning(row.handler, f"{row.handler} on {row.event} never ran: {reason}.", at=at)


@rule("handler-never-fires", hint="An evaluator's counters restart in each run, so filter on the trainer's event.")
def filter_counts_from_zero_in_each_run(run: Evidence) -> Iterator[Finding]:
    """A filter waits for a count that no single run of the engine reaches, though all runs together do. A logger on an
    iteration's event is fine."""
    for row in _silent(run):
        is_reached_in_all = row.runs > 1 and row.filtered >= (row.filter_period or math.inf)
        if is_reached_in_all and (_jobs(row) or row.event not in ITERATION_EVENTS):
            reason = f"the counters restarted in each of {row.runs} runs, and never met its filter ({row.filter})"
            yield _never_ran(run, row, reason)


@rule("handler-never-fires", tables="registrations.roles")
def handler_misses_its_moment(run: Evidence) -> Iterator[Finding]:
    """A handler that saves, evaluates, stops or schedules never ran in a run that went to its end, and nothing else did
    that job. Or a handler waited for a `once` that never came, or for `STARTED` or a fetch when those had passed."""
    for row in _silent(run):
        job = _job_left_undone(run, row)
        why = f"its filter ({row.filter}) said no {plural(row.filtered, 'time')}"
        if job and not row.runs:
            yield _never_ran(run, row, f"its engine never ran, and nothing else {job}")
        elif job and row.filtered:
            yield _never_ran(run, row, f"{why}, and nothing else {job}")
        elif row.filtered and row.filter_kind == "once" and run.outcomes == {"completed"}:
            yield _never_ran(run, row, why)
        elif row.runs and not row.filtered and row.event in _FIRST and not row.by_framework:
            yield _never_ran(run, row, "the event was not fired after it was attached")
