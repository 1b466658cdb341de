"""Ranks that drift apart, train on the same data, or wait for each other in vain.

A job may have a thousand ranks, so these read only a few columns of each, and more of those that stand out.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.data.batches import training_batches
from event_recorder.schema import Channel
from event_recorder.text import listing
from event_recorder.views.outcome import is_from_collective
from event_recorder.views.tables import Row, grouped

_LOOK = ["engine", "engine_run", "iteration", "in_graph", "model", "parameter"]


def _named(ranks: list[Evidence]) -> str:
    return listing((f"rank {rank.manifest.global_rank}" for rank in ranks), 4)


def _weights(rank: Evidence) -> dict[tuple[Any, ...], float]:
    """The fingerprints of the parameters that this rank trains and holds whole, by the columns in `_LOOK`."""
    whole = pc.field("optimizer_id").is_valid() & (pc.field("sharded").is_null() | ~pc.field("sharded"))
    rows = rank.reader.arrow("parameters", [*_LOOK, "fingerprint"], whole & pc.field("fingerprint").is_valid())
    *look, fingerprints = rows.to_pydict().values()
    return dict(zip(zip(*look, strict=True), fingerprints, strict=True))


def _lasting_differences(ours: dict[Any, float], theirs: dict[Any, float], tolerance: float) -> list[Row]:
    """Empty if the ranks came together again, as in local SGD."""
    if ours == theirs:
        return []
    shared = [look for look in ours if look in theirs]
    close = np.isclose([ours[look] for look in shared], [theirs[look] for look in shared], tolerance, 1e-9, True)
    rows = [
        Row(**dict(zip(_LOOK, look, strict=True)), differs=not same) for look, same in zip(shared, close, strict=True)
    ]
    for row in rows:
        row.at_end = row.in_graph is None
    moments = grouped(rows, "engine", "engine_run", "iteration", "at_end").values()
    apart = [any(row.differs for row in moment) for moment in moments]
    return [row for row in rows if row.differs] if apart == sorted(apart) else []


def _first_unequal_gradient(one: Evidence, other: Evidence, tolerance: float) -> tuple[int, float, float] | None:
    for ours, theirs in zip(one.gradient_norms.values(), other.gradient_norms.values(), strict=False):
        steps = min(len(ours), len(theirs))
        apart = np.flatnonzero(~np.isclose(ours.values[:steps], theirs.values[:steps], tolerance, 0, equal_nan=True))
        if len(apart):
            return int(ours.iteration[apart[0]]), ours.values[apart[0]], theirs.values[apart[0]]
    return None


@rule(
    "rank-divergence",
    needs=Channel.OPTIM | Channel.GRADS,
    across_ranks=True,
    hint=(
        "Wrap the model in DistributedDataParallel and call the wrapper, not its .module; step and schedule alike on "
        "every rank."
    ),
)
def weights_differ_between_ranks(job: list[Evidence], *, tolerance: float = 1e-6) -> Iterator[Finding]:
    """The ranks' weights differ by over `tolerance` and do not come together again, so each trains a model of its own.
    Shards, and ranks that average now and then, are fine."""
    reference = _weights(job[0])
    differences = {rank: _lasting_differences(reference, _weights(rank), tolerance) for rank in job[1:]}
    diverged = [rank for rank, rows in differences.items() if rows]
    if not diverged:
        return
    rows = differences[diverged[0]]
    at, location = Row(engine=rows[0].engine, engine_run=rows[0].engine_run, iteration=rows[0].iteration), None
    message = (
        f"The weights of {_named(diverged)} differ from those of {_named(job[:1])}: {listing(job[0].names(rows))}."
    )
    if unequal := _first_unequal_gradient(job[0], diverged[0], tolerance):
        iteration, ours, theirs = unequal
        at.iteration = min(at.iteration, iteration)
        location = job[0].backward_location(job[0].trainings[0])
        message += (
            f" Their gradients are not averaged: the norms at iteration {iteration} are {ours:.4g} and {theirs:.4g}."
        )
    yield Finding.error(_named(diverged), message, at=at, location=location, evidence={"ranks": len(diverged)})


@rule(
    "repeated-batches",
    needs=Channel.DATA | Channel.OPTIM,
    across_ranks=True,
    hint="Give each rank its own share of the data, with DistributedSampler or idist.auto_dataloader.",
)
def ranks_get_the_same_batches(job: list[Evidence], *, min_shared: int = 4) -> Iterator[Finding]:
    """The first two ranks train on the very same batches, at least `min_shared`, so the second adds nothing. Ranks that
    share a sharded model, as in tensor parallelism, are left out."""
    if len(job) < 2 or any(row.sharded for row in job[0].parameters):
        return
    for training, twin in zip(job[0].trainings, job[1].trainings, strict=False):
        ours, theirs = training_batches(job[0], training), training_batches(job[1], twin)
        if len(ours.seq) >= min_shared and np.array_equal(ours.signature, theirs.signature):
            yield Finding.warning(
                training.engine,
                f"{_named(job[:2])} train on the very same {len(ours.seq)} batches.",
                at=job[0].row_at("tensors", ours.seq[0]),
                location=training.location,
                evidence={"batches": len(ours.seq)},
            )


def _failed_in_collective(rank: Evidence) -> Row | None:
    """The outermost handler in which it did."""
    if rank.manifest.ended == "finished" and "errors" not in rank.manifest.parts:
        return None
    if not any(map(is_from_collective, rank.rows("errors", ["traceback"]))):
        return None
    return rank.first("handlers", status="raised")


def _waiting_in_collective(rank: Evidence, min_seconds: float) -> Row | None:
    """The outermost handler in which it is, or was when it died."""
    waiting = [] if rank.process.state == "ended" else rank.rows("handlers", status="unfinished")
    if not waiting:
        return None
    reducing = {row.handler_id for row in rank.accesses if row.access == "collective"}
    # A metric reduces across ranks in its `completed`.
    if not any(call.handler_id in reducing or call.handler.endswith(".completed") for call in waiting):
        return None
    has_waited = rank.process.state != "alive" or (time.time_ns() - waiting[-1].timestamp) / 1e9 >= min_seconds
    return waiting[0] if has_waited else None


def _went_past(rank: Evidence, call: Row) -> bool:
    """Whether this rank fired the same event, and did not stay in that handler."""
    moment = {"event": call.event, "engine": call.engine, "root_iteration": call.root_iteration}
    if rank.first("events", [], **moment) is None:
        return False
    if statuses := {row.status for row in rank.rows("handlers", ["status"], handler=call.handler, **moment)}:
        return statuses <= {"ran", "filtered"}
    return not any(row.handler == call.handler and row.event == call.event for row in rank.registrations)


def _lone_collective(job: list[Evidence], calls: dict[Evidence, Row | None], how: str) -> Iterator[Finding]:
    stuck = [(rank, call) for rank, call in calls.items() if call is not None]
    # Ranks that are stuck at the same place have the same answer.
    places = {(call.root_iteration or 0, call.handler): (rank, call) for rank, call in reversed(stuck)}
    for _, (rank, call) in sorted(places.items()):
        if absent := [other for other in job if other is not rank and _went_past(other, call)]:
            yield Finding.error(
                call.handler,
                f"On {call.event}, {_named([rank])} {how} in a collective inside {call.handler}, which "
                f"{_named(absent)} did not join.",
                at=call,
                location=call.location,
                evidence={"rank": rank.manifest.global_rank, "absent_ranks": len(absent)},
            )
            return


_COLLECTIVE_EFFECTS = ["handler-never-fires", "rank-divergence", "run-failed"]
_COLLECTIVE_HINT = (
    "Run it on every rank, and keep only the printing or saving to rank 0. Ignite's metrics reduce across all ranks."
)


@rule("rank-only-collective", across_ranks=True, explains=_COLLECTIVE_EFFECTS, hint=_COLLECTIVE_HINT)
def collective_fails_on_one_rank(job: list[Evidence]) -> Iterator[Finding]:
    """A rank failed in a collective inside a handler, and another rank went past that event without it."""
    yield from _lone_collective(job, {rank: _failed_in_collective(rank) for rank in job}, "failed")


@rule("rank-only-collective", across_ranks=True, explains=_COLLECTIVE_EFFECTS, hint=_COLLECTIVE_HINT)
def collective_hangs_on_one_rank(job: list[Evidence], *, min_seconds: float = 10) -> Iterator[Finding]:
    """A rank has waited in such a collective for `min_seconds` s, or was killed there."""
    yield from _lone_collective(job, {rank: _waiting_in_collective(rank, min_seconds) for rank in job}, "is stuck")
