"""Data that runs out, repeats itself, or is cut to an old length."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import plural
from event_recorder.views.tables import Row, grouped


@view
def _passes(run: Evidence) -> dict[int, list[Row]]:
    """By `engine_id`: each time that data was given, started again or ran out."""
    given = pc.field("origin").isin(["run", "set_data"])
    chosen = given | (pc.field("call") == "iter") | (pc.field("status") == "exhausted")
    return grouped(run.rows("dataloader_calls", ["call", "origin", "lengths", "global_step"], chosen), "engine_id")


@rule(
    "data-exhausted",
    explains=["handler-never-fires", "early-stopping-misfire", "scheduler-wrong-cadence"],
    hint=(
        "Give run() something that can be iterated again, such as a DataLoader or a list, not an iterator or a "
        "generator."
    ),
)
def data_is_empty_when_restarted(run: Evidence) -> Iterator[Finding]:
    """The data gave nothing when the engine started it again, so epochs ended early or were empty."""
    for engine_id, calls in _passes(run).items():
        empty = [
            call
            for before, call in pairwise(calls)
            if before.call == "iter" and call.call == "next" and before.global_step == call.global_step
        ]
        if empty:
            row, epochs = empty[0], len(grouped(empty, "engine_run", "epoch"))
            iteration = row.global_step if row.parent_seq is None else row.root_iteration
            yield Finding.error(
                row.engine,
                f"After {plural(row.global_step, 'iteration')} of its run {row.engine_run}, {row.engine}'s data gave "
                f"nothing when started again; {plural(epochs, 'epoch')} ended early or were empty.",
                at=Row(engine=row.engine, engine_run=row.engine_run, iteration=iteration),
                location=run.run_location(engine_id),
                evidence={"iterations": row.global_step, "epochs": epochs},
            )


def _length(call: Row) -> int:
    return call.lengths[0] if call.lengths else -1


def _length_changes(run: Evidence) -> Iterator[tuple[Row, int, int]]:
    """Each call at which an engine's data has another length than before, with the old length and the new."""
    for calls in _passes(run).values():
        for before, call in pairwise(call for call in calls if call.call != "next"):
            old, new = _length(before), _length(call)
            if old > 0 and new > 0 and old != new:
                yield call, old, new


def _stale_length(run: Evidence, call: Row, old: int, new: int) -> Iterator[Finding]:
    """A finding if the run ended with the old epoch length, and went on for long enough for that to matter."""
    rows = [row for row in run.runs if row.engine_id == call.engine_id]
    start = next((row for row in reversed(rows) if row.seq < call.seq), None)
    end = next((row for row in rows if row.seq > call.seq), None)
    if start is None or end is None or (start.epoch_length_given and call.origin != "set_data"):
        return
    if end.epoch_length == old and end.iteration - call.global_step >= min(old, new):
        yield Finding.warning(
            call.engine,
            f"{call.engine}'s data now has {plural(new, 'batch')}, but its epochs stayed {old} iterations long, the "
            "length of the old data.",
            at=Row(engine=call.engine, engine_run=call.engine_run, iteration=call.global_step + 1),
            location=run.attached_at(call.parent_seq) or run.run_location(call.engine_id),
            evidence={"epoch_length": old, "batches": new},
        )


_LENGTH_HINT = "Set engine.state.epoch_length = len(data) along with the new data."


@rule("stale-epoch-length", hint=_LENGTH_HINT)
def new_data_keeps_old_length(run: Evidence) -> Iterator[Finding]:
    """The engine was given data of another length, and its epochs kept the old one, so they skip or repeat batches."""
    for call, old, new in _length_changes(run):
        if call.call == "load":
            yield from _stale_length(run, call, old, new)


@rule("stale-epoch-length", hint=_LENGTH_HINT)
def resized_data_keeps_old_length(run: Evidence, *, change: float = 0.2) -> Iterator[Finding]:
    """The same loader grew or shrank by over `change` of its length, and the epochs did not. A loader that buckets by
    length varies by less."""
    for call, old, new in _length_changes(run):
        if call.call == "iter" and abs(new - old) > change * old:
            yield from _stale_length(run, call, old, new)


@dataclass(frozen=True)
class Batches:
    """Arrays with an entry for each batch of a training run. Equal batches have equal signatures."""

    seq: Any
    epoch: Any
    iteration: Any
    signature: Any


@view
def training_batches(run: Evidence, training: EngineRun) -> Batches:
    chosen = training.where & (pc.field("source") == "batch") & (pc.field("std") > 0)
    chosen &= pc.field("fingerprint").is_valid() & (not run.manifest.settings.get("fake_data"))
    signature = pc.field("fingerprint") + pc.field("std")
    rows = run.arrow_totals(
        "tensors", ["epoch", "iteration"], chosen, ["fingerprint", "std"], seq=("seq", "min"), sum=(signature, "sum")
    ).sort_by("seq")
    return Batches(*(rows[name].to_numpy() for name in ("seq", "epoch", "iteration", "sum")))


def _loads(run: Evidence, training: EngineRun) -> list[Row]:
    return [load for load in run.loads if run.run_of(load) is training]


def _minibatch_trainings(run: Evidence, min_batches: int) -> Iterator[tuple[EngineRun, Batches]]:
    """Full-batch methods see the same batch in every step, and are left out."""
    if "LBFGS" in run.optimizers.values():
        return
    for training in run.trainings:
        batches = training_batches(run, training)
        if len(batches.seq) >= min_batches and not any(load.length == 1 for load in _loads(run, training)):
            yield training, batches


def _identical_epochs(run: Evidence, min_batches: int) -> Iterator[tuple[EngineRun, int, int, Row | None]]:
    """The runs whose epochs are all alike: with their number, their batches, and the first row of the second.

    Batches are compared by their place in the epoch, as not every step's is recorded.
    """
    for training, batches in _minibatch_trainings(run, min_batches):
        steps = run.totals("steps", ["epoch"], training.where, first=("iteration", "min"), count=("seq", "count"))
        epochs = {row.epoch: row for row in steps}
        by_place: dict[int, dict[int, float]] = {}
        for epoch, iteration, signature in zip(batches.epoch, batches.iteration, batches.signature, strict=True):
            by_place.setdefault(epoch, {})[iteration - epochs[epoch].first] = signature
        first, *others = by_place.values()
        pairs = [(first[place], signature) for epoch in others for place, signature in epoch.items() if place in first]
        if pairs and len(set(first.values())) > 1 and all(one == other for one, other in pairs):
            second = run.row_at("tensors", batches.seq[len(first)])
            yield training, len(epochs), epochs[batches.epoch[0]].count, second


_REPEAT_NEEDS = Channel.DATA | Channel.OPTIM
_ITERATOR_HINT = (
    "Make the iterator once and keep drawing from it. With workers, give each its own share of the data and its own "
    "seed."
)


@rule("repeated-batches", needs=_REPEAT_NEEDS, hint=_ITERATOR_HINT)
def batch_equals_the_one_before(run: Evidence, *, min_batches: int = 8, share: float = 0.45) -> Iterator[Finding]:
    """Of at least `min_batches` training batches, a share of `share` equal the one before. Two workers that each read
    the whole of an iterable data set give one half."""
    for training, batches in _minibatch_trainings(run, min_batches):
        again = np.diff(batches.signature) == 0
        is_neighbour = (np.diff(batches.iteration) == 1) | again
        total = 1 + int(is_neighbour.sum())
        different = len(np.unique(batches.signature))
        if again.sum() >= share * max(total, min_batches):
            yield Finding.error(
                training.engine,
                f"{again.sum()} of {training.engine}'s {total} batches equal the one before; only {different} are "
                "different.",
                at=run.row_at("tensors", batches.seq[1:][again][0]),
                location=training.location,
                evidence={"repeats": again.sum(), "batches": total, "different": different},
            )


def _sampler(run: Evidence, training: EngineRun) -> str | None:
    return next((load.shuffled_by for load in reversed(_loads(run, training)) if load.shuffled_by), None)


@rule(
    "repeated-batches",
    needs=_REPEAT_NEEDS,
    hint="Call sampler.set_epoch(engine.state.epoch) on EPOCH_STARTED, and do not seed again in every epoch.",
)
def shuffled_epochs_are_identical(run: Evidence, *, min_batches: int = 8) -> Iterator[Finding]:
    """All epochs have the same batches in the same order, at least `min_batches` in all, though the sampler is meant
    to shuffle."""
    for training, epochs, length, second in _identical_epochs(run, min_batches):
        if sampler := _sampler(run, training):
            yield Finding.warning(
                sampler,
                f"All {epochs} epochs of {training.engine} have the same {length} batches in the same order, though "
                f"{sampler} is meant to shuffle.",
                at=second,
                location=training.location,
                evidence={"epochs": epochs, "batches": length},
            )


@rule("repeated-batches", needs=_REPEAT_NEEDS, hint=_ITERATOR_HINT)
def epochs_never_reach_the_rest(run: Evidence, *, min_batches: int = 8) -> Iterator[Finding]:
    """All epochs have the same batches, at least `min_batches` in all, though the data holds more."""
    for training, epochs, length, second in _identical_epochs(run, min_batches):
        loads = _loads(run, training)
        longest = max(row.epoch_length or length for row in (training.start, training.end) if row) if loads else 0
        if loads and loads[-1].length > longest and not _sampler(run, training):
            yield Finding.warning(
                training.engine,
                f"All {epochs} epochs of {training.engine} have the same {length} batches in the same order, of the "
                f"{loads[-1].length} that there are.",
                at=second,
                location=training.location,
                evidence={"epochs": epochs, "batches": length, "available": loads[-1].length},
            )
