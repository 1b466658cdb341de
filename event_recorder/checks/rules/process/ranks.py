"""Ranks that drift apart, train on the same data, or wait for each other in vain.

A job may have a thousand ranks, so these read only a few columns of each, and more of those that stand out.
"""

import math
import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule
from event_recorder.text import listing
from event_recorder.views.curves import joined
from event_recorder.views.data import batch_signatures
from event_recorder.views.outcome import errors, is_from_collective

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
    rows = [Row(**dict(zip(_LOOK, look, strict=True)), look=look) for look in ours if look in theirs]
    for row in rows:
        row.at_end = row.in_graph is None
        row.differs = not math.isclose(ours[row.look], theirs[row.look], rel_tol=tolerance, abs_tol=1e-9)
    moments = grouped(rows, "engine", "engine_run", "iteration", "at_end").values()
    apart = [any(row.differs for row in moment) for moment in moments]
    return [row for row in rows if row.differs and apart == sorted(apart)]


def _is_one_job(job: list[Evidence]) -> bool:
    """Tasks of one launch that form no process group may be independent, as those of a sweep under srun are."""
    return len(job) > 1 and job[0].first("context", [], name="process_group", value="False") is None


@rule("rank-divergence", across_ranks=True)
def weights_differ_between_ranks(job: list[Evidence], *, tolerance: float = 1e-6) -> Iterator[Finding]:
    """The ranks' weights differ by over `tolerance` and do not come together again, so each trains a model of its own.
    Shards, and ranks that average now and then, are fine. It is a note if they formed no process group."""
    reference = _weights(job[0])
    differences = {rank: _lasting_differences(reference, _weights(rank), tolerance) for rank in job[1:]}
    if not (diverged := [rank for rank, rows in differences.items() if rows]):
        return
    rows = differences[diverged[0]]
    message = (
        f"The weights of {_named(diverged)} differ from those of {_named(job[:1])}: {listing(job[0].names(rows))}."
    )
    at = rows[0]
    ours, theirs = (joined(rank.gradient_norms.values()) for rank in (job[0], diverged[0]))
    steps = min(len(ours), len(theirs))
    for step in np.flatnonzero(~np.isclose(ours.values[:steps], theirs.values[:steps], tolerance, 0, True))[:1]:
        at.iteration = min(at.iteration, int(ours.iteration[step]))
        at.location = job[0].backward_location(job[0].trainings[0])
        message += (
            f" Their gradients are not averaged: the norms are {ours.values[step]:.4g} and {theirs.values[step]:.4g}."
        )
    yield Finding.of("error" if _is_one_job(job) else "note", _named(diverged), message, at=at)


@rule("repeated-batches", across_ranks=True, hint="Give each rank its own share of the data, with DistributedSampler.")
def ranks_get_the_same_batches(job: list[Evidence], *, min_shared: int = 4) -> Iterator[Finding]:
    """The first two ranks train on the very same batches, at least `min_shared`, so the second adds nothing. Ranks that
    share a sharded model, as in tensor parallelism, are left out."""
    if not _is_one_job(job) or any(row.sharded for row in job[0].parameters):
        return
    for training, twin in zip(job[0].trainings, job[1].trainings, strict=False):
        ours = batch_signatures(job[0], training)
        theirs = batch_signatures(job[1], twin)
        shared = np.intersect1d(ours.iteration, theirs.iteration)  # each rank chooses which batches it records
        if len(shared) >= min_shared and np.array_equal(ours.at(shared), theirs.at(shared)):
            message = f"{_named(job[:2])} train on the very same batches, in all {len(shared)} that were compared."
            yield Finding.warning(training.engine, message, at=job[0].row_at("tensors", ours.seq[0]))


def _stuck_in(rank: Evidence, min_seconds: float) -> Row | None:
    """The outermost handler in which a rank failed in a collective, is waiting in one, or was when it died."""
    if rank.manifest.ended == "finished" and "errors" not in rank.manifest.parts:
        return None
    if any(map(is_from_collective, rank.rows("errors", ["traceback"]))):
        return rank.first("handlers", status="raised")
    if rank.process.state == "ended" or not (waiting := rank.rows("handlers", status="unfinished")):
        return None
    reducing = {row.handler_id for row in rank.accesses if row.access == "collective"}
    # A metric reduces across ranks in its `completed`.
    reduces = any(call.handler_id in reducing or call.handler.endswith(".completed") for call in waiting)
    has_waited = rank.process.state != "alive" or (time.time_ns() - waiting[-1].timestamp) / 1e9 >= min_seconds
    return waiting[0] if reduces and has_waited else None


def _went_past(rank: Evidence, call: Row) -> bool:
    """Whether this rank fired the same event, and did not stay in that handler."""
    moment = {"event": call.event, "engine": call.engine, "root_iteration": call.root_iteration}
    if rank.first("events", [], **moment) is None:
        return False
    if statuses := {row.status for row in rank.rows("handlers", ["status"], handler=call.handler, **moment)}:
        return statuses <= {"ran", "filtered"}
    return not any(row.handler == call.handler and row.event == call.event for row in rank.registrations)


@rule("rank-only-collective", across_ranks=True)
def handler_has_a_lone_collective(job: list[Evidence], *, min_seconds: float = 10) -> Iterator[Finding]:
    """A rank failed in a collective inside a handler, has waited there for `min_seconds` s, or was killed there.
    Another rank went past that event without it."""
    stuck = [(rank, call) for rank in job if (call := _stuck_in(rank, min_seconds))]
    # Ranks that are stuck at the same place have the same answer.
    places = {(call.root_iteration or 0, call.handler): (rank, call) for rank, call in reversed(stuck)}
    for _, (rank, call) in sorted(places.items()):
        if absent := [other for other in job if other is not rank and _went_past(other, call)]:
            message = (
                f"On {call.event}, {_named([rank])} got stuck in a collective inside {call.handler}, which "
                f"{_named(absent)} did not join."
            )
            yield Finding.error(call.handler, message, at=call)
            return


@rule(
    "rank-only-collective",
    across_ranks=True,
    hint="Look at what that rank alone does before run(). Making a DiskSaver is a collective, so all ranks must do it.",
)
def rank_is_held_up_before_its_engine(job: list[Evidence]) -> Iterator[Finding]:
    """A collective timed out, and a rank never reached an engine. Had that rank died, the others would have been cut
    off at once: it was waiting, as in a collective of its own."""
    if missing := listing((f"rank {rank}" for rank in job[0].reader.missing_ranks()), 4):
        for error in filter(is_from_collective, errors(job[0], "failure")):
            if re.search(r"timed? ?out", error.message, re.IGNORECASE):
                message = f"{_named(job[:1])} timed out in a collective, while {missing} was held up before its engine."
                yield Finding.error(missing, message, at=error)
