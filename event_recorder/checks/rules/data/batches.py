"""Data that runs out, repeats itself, or is cut to an old length."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Curve, EngineRun, Evidence, Finding, Row, grouped, rule, view
from event_recorder.text import plural
from event_recorder.views.data import batch_signatures, data_given, data_of


@view
def _restarts(run: Evidence) -> list[list[Row]]:
    """For each engine: each time that data was given, started again or ran out."""
    given = pc.field("origin").isin(["run", "set_data"])
    chosen = given | (pc.field("call") == "iter") | (pc.field("status") == "exhausted")
    rows = run.rows("dataloader_calls", ["call", "origin", "lengths", "global_step"], chosen)
    return list(grouped(rows, "engine_id").values())


@rule("data-exhausted")
def data_is_empty_when_restarted(run: Evidence) -> Iterator[Finding]:
    """The data gave nothing when the engine started it again, so epochs ended early or were empty."""
    for calls in _restarts(run):
        starts = [(start, end) for start, end in pairwise(calls) if (start.call, end.call) == ("iter", "next")]
        if empty := [end for start, end in starts if start.global_step == end.global_step]:
            row = empty[0]
            epochs = len(grouped(empty, "engine_run", "epoch"))
            message = (
                f"After {plural(row.global_step, 'iteration')} of its run {row.engine_run}, {row.engine}'s data gave "
                f"nothing when started again; {plural(epochs, 'epoch')} ended early or were empty."
            )
            yield Finding.error(row.engine, message, at=row, evidence={"iterations": row.global_step, "epochs": epochs})


@rule("stale-epoch-length")
def epochs_keep_the_old_length(run: Evidence, *, change: float = 0.2) -> Iterator[Finding]:
    """The engine was given data of another length, or its loader grew or shrank by over a share of `change`. Its epochs
    kept the old length, so they skip or repeat batches. A loader that buckets by length varies by less."""
    for calls in _restarts(run):
        for before, call in pairwise(call for call in calls if call.call != "next" and call.lengths):
            old = before.lengths[0]
            new = call.lengths[0]
            has_changed = min(old, new) > 0 and old != new and (call.call == "load" or abs(new - old) > change * old)
            own = run.run_of(call)
            if not has_changed or own is None or own.start is None or own.end is None:
                continue
            is_meant = own.start.epoch_length_given and call.origin != "set_data"
            if not is_meant and own.end.epoch_length == old and own.end.iteration - call.global_step >= min(old, new):
                message = (
                    f"{call.engine}'s data now has {plural(new, 'batch')}, but its epochs stayed {old} iterations "
                    "long, the length of the old data."
                )
                at = Row(engine=call.engine, engine_run=call.engine_run, iteration=call.global_step + 1)
                yield Finding.warning(call.engine, message, at=at, location=run.attached_at(call.parent_seq))


@rule("stale-epoch-length", hint="Make __len__ of the sampler or dataset give the number that it yields.")
def data_is_shorter_than_its_len(run: Evidence) -> Iterator[Finding]:
    """The engine took its epoch length from `len(data)`, and the first pass ended sooner. Each epoch is then filled up
    from the next pass, so it repeats some samples and drifts against the passes."""
    for calls in _restarts(run):
        end = next((call for call in calls if call.call == "next"), None)
        own = end and run.run_of(end)
        if not end or not own or own.engine_run > 1 or not own.start or own.start.iteration:
            continue
        length = own.start.epoch_length or 0
        given = [row.length for row in data_given(run, own.engine_id) if row.seq < end.seq]
        if 0 < end.global_step < length and given in ([-1], [length]) and not own.start.epoch_length_given:
            message = (
                f"The len() of {own.engine}'s data is {length}, but it yielded only "
                f"{plural(end.global_step, 'batch')}, so the epoch was filled up from a second pass."
            )
            yield Finding.warning(own.engine, message, at=end, evidence={"length": length, "batches": end.global_step})


def _minibatch_trainings(run: Evidence, min_batches: int) -> Iterator[tuple[EngineRun, Curve]]:
    """Full-batch methods see the same batch in every step, and are left out."""
    for training in run.trainings:
        batches = batch_signatures(run, training)
        is_full_batch = data_of(run, training).length == 1 or "LBFGS" in run.optimizers.values()
        if len(batches) >= min_batches and not is_full_batch:
            yield training, batches


@rule("repeated-batches")
def batch_equals_the_one_before(run: Evidence, *, min_batches: int = 8, share: float = 0.45) -> Iterator[Finding]:
    """Of at least `min_batches` training batches, a share of `share` equal the one before. Two workers that each read
    the whole of an iterable data set give one half."""
    for training, batches in _minibatch_trainings(run, min_batches):
        again = np.diff(batches.values) == 0
        # Not every step's batch is recorded, and two that differ tell nothing unless they are neighbours.
        total = 1 + int(((np.diff(batches.iteration) == 1) | again).sum())
        if again.sum() >= share * max(total, min_batches):
            message = (
                f"{again.sum()} of {total} batches of {training.engine} equal the one before; only "
                f"{len(np.unique(batches.values))} are different."
            )
            at = run.row_at("tensors", batches.seq[1:][again][0])
            yield Finding.error(training.engine, message, at=at, evidence={"repeats": again.sum(), "batches": total})


@rule(
    "repeated-batches",
    hint="Call sampler.set_epoch(engine.state.epoch) on EPOCH_STARTED. Do not seed or restart the data in each epoch.",
)
def epochs_are_identical(run: Evidence, *, min_batches: int = 8) -> Iterator[Finding]:
    """All epochs have the same batches in the same order, at least `min_batches` in all, though the sampler is meant
    to shuffle or the data holds more."""
    for training, batches in _minibatch_trainings(run, min_batches):
        epochs = run.totals("steps", ["epoch"], training.where, first=("iteration", "min"), steps=("seq", "count"))
        starts = np.sort([epoch.first for epoch in epochs])
        # Batches are compared by their place in the epoch, as not every step's is recorded.
        places = batches.iteration - starts[np.searchsorted(starts, batches.iteration, "right") - 1]
        alike = set(zip(places, batches.values, strict=True))
        if not len(batches) > len(alike) == len(set(places)) or len(set(batches.values)) == 1:
            continue
        data = data_of(run, training)
        same = (
            f"All {len(epochs)} epochs of {training.engine} have the same {epochs[0].steps} batches in the same order"
        )
        at = run.row_at("tensors", batches.seq[batches.iteration >= starts[1]][0])
        if data.shuffled_by:
            yield Finding.warning(data.shuffled_by, f"{same}, though {data.shuffled_by} is meant to shuffle.", at=at)
        elif data.length > max(getattr(training.start, "epoch_length", 0) or 0, *(epoch.steps for epoch in epochs)):
            yield Finding.warning(training.engine, f"{same}, of the {data.length} that there are.", at=at)
