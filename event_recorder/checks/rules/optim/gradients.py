"""Gradients that are stale, thrown away or never applied."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import IN_ENGINE, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped, select


@dataclass(frozen=True)
class Buffer:
    """One watched parameter's gradient. Each array has an entry for each backward pass."""

    #: Its optimizer, model and name.
    label: Row
    seq: Any
    #: The `seq` of the backward pass.
    backward: Any
    engine_id: Any
    #: Tells apart the iterations of all runs of one engine.
    moment: Any
    #: It was non-zero before the pass; the pass added to it.
    held: Any
    written: Any
    #: The number of steps that the optimizer had taken.
    step: Any
    #: The `seq` of all those steps.
    step_seqs: Any


@view
def _buffers(run: Evidence) -> list[Buffer]:
    """Those of the optimizers that stepped."""
    known = IN_ENGINE & pc.field("held").is_valid() & pc.field("written").is_valid()
    columns = ["seq", "parent_seq", "engine_id", "engine_run", "iteration", "held", "written"]
    found = []
    for label in run.totals("grad_buffers", ["optimizer", "optimizer_id", "model", "parameter"], n=("seq", "count")):
        if label.optimizer_id in run.optimizers:
            rows = run.arrays("grad_buffers", columns, known, **_identity(label))
            step_seqs = run.optimizer_steps(label.optimizer_id).seq
            moment = (rows.engine_run.astype(np.int64) << 40) + rows.iteration.astype(np.int64)
            step = np.searchsorted(step_seqs, rows.seq)
            found.append(
                Buffer(
                    label, rows.seq, rows.parent_seq, rows.engine_id, moment, rows.held, rows.written, step, step_seqs
                )
            )
    return [buffer for buffer in found if len(buffer.seq)]


def _identity(label: Row) -> dict[str, Any]:
    return {"optimizer_id": label.optimizer_id, "model": label.model, "parameter": label.parameter}


def _row(run: Evidence, seq: Any) -> Row:
    row = run.row_at("grad_buffers", seq)
    assert row is not None
    return row


def _line(run: Evidence, row: Row) -> str | None:
    return run.backward_location(row) or run.optimizer_location(row.optimizer_id)


_STALE_EFFECTS = [
    *("exploding-gradients", "non-finite", "dead-relu", "amp-steps-skipped"),
    *("not-learning", "learning-rate-too-high"),
]


@rule(
    "missing-zero-grad",
    needs=Channel.OPTIM,
    explains=_STALE_EFFECTS,
    hint="Call zero_grad() on this optimizer once between a step and the next backward pass.",
)
def gradient_is_kept_after_step(run: Evidence, *, share: float = 0.5, min_steps: int = 2) -> Iterator[Finding]:
    """After a share of `share` of an optimizer's steps, and at least `min_steps`, a gradient was still there at every
    backward pass before the next step. Each step then applies the sum of all earlier gradients. Two parameters of each
    optimizer are watched."""
    stale = []
    for buffer in _buffers(run):
        steps = np.unique(buffer.step[buffer.step > 0])
        kept = np.setdiff1d(steps, buffer.step[~buffer.held])
        if len(kept) >= max(min_steps, share * len(steps)):
            row = _row(run, buffer.seq[buffer.step == kept[0]][0])
            stale.append(Row(**vars(row), kept=len(kept), steps=len(steps)))
    for rows in grouped(stale, "optimizer_id").values():
        row, names = rows[0], listing(run.names(rows))
        yield Finding.error(
            names,
            f"After {row.kept} of {row.optimizer}'s {row.steps} steps, {names} kept the old gradient, and the next "
            "backward pass added to it.",
            at=row,
            location=_line(run, row),
            evidence={"steps_with_old_gradient": row.kept, "steps": row.steps},
        )


@rule(
    "missing-zero-grad",
    needs=Channel.OPTIM,
    explains=_STALE_EFFECTS,
    hint="Call model.zero_grad() between an update and the next backward pass.",
)
def gradient_is_kept_after_update_by_hand(run: Evidence, *, min_passes: int = 16) -> Iterator[Finding]:
    """A run changes the weights without an optimizer, and each of its first backward passes, `min_passes` at least,
    added to the gradient of the pass before."""
    for training in (one for one in run.trainings if not one.optimizer_steps):
        rows = run.rows("grad_buffers", None, training.where & pc.field("optimizer_id").is_null())
        if len(rows) < min_passes or not all(row.held for row in rows[1:]):
            continue
        row = rows[1]
        looks = {one.fingerprint for one in run.parameters_of(training) if one.key == (row.model, row.parameter)}
        # One update at the very end may well be meant to use the sum.
        if len(looks - {None}) > 2:
            (name,) = run.names([row])
            yield Finding.error(
                name,
                f"{name} is updated without an optimizer, and its gradient was never cleared in the first {len(rows)} "
                "backward passes. Each update applies the sum of all earlier gradients.",
                at=row,
                location=run.backward_location(row),
                evidence={"passes": len(rows)},
            )


@view
def _fates(run: Evidence) -> list[tuple[Buffer, Any, Any]]:
    """Each buffer with two masks of its passes: cleared before a later pass of the same step; empty at the step."""
    buffers = _buffers(run)
    is_blank = ~pc.field("has_grad") | (pc.field("norm") == 0)
    names = {buffer.label.parameter for buffer in buffers}
    blanks = run.arrow("grad_stats", ["seq", "optimizer_id", "model", "parameter"], is_blank, parameter=names)
    fates = []
    for buffer in buffers:
        own = select(blanks, **_identity(buffer.label))["seq"].to_numpy()
        empty_at_step = np.isin(buffer.step, np.searchsorted(buffer.step_seqs, own) - 1)
        clearings = np.cumsum(~buffer.held)
        last_pass_of_step = np.searchsorted(buffer.step, buffer.step, "right") - 1
        fates.append((buffer, clearings < clearings[last_pass_of_step], empty_at_step))
    return fates


def _lost_groups(run: Evidence, by: str) -> Iterator[tuple[Row, int, int]]:
    """For each engine with a `moment` or `backward` whose watched gradients were all lost: the first row of such a
    group, their number, and the number of all groups."""
    pieces = [
        np.column_stack([buffer.engine_id, getattr(buffer, by), buffer.seq, cleared | empty])[buffer.written]
        for buffer, cleared, empty in _fates(run)
    ]
    engine_ids, groups, seqs, lost = np.concatenate(pieces or [np.empty((0, 4))]).T
    for engine_id in np.unique(engine_ids[lost == 1]):
        own = engine_ids == engine_id
        all_lost = np.setdiff1d(groups[own], groups[own & (lost == 0)])
        if len(all_lost):
            yield _row(run, seqs[own & (groups == all_lost[0])].min()), len(all_lost), len(np.unique(groups[own]))


_DISCARD_NEEDS = Channel.OPTIM | Channel.GRADS
_DISCARD_EFFECTS = ["dead-relu", "not-learning", "weights-not-moving", "evaluated-model-not-trained"]
_DISCARD_HINT = (
    "Clear gradients right after the optimizer's step, not between a backward pass and the step that needs it."
)


@rule("gradients-discarded", needs=_DISCARD_NEEDS, explains=_DISCARD_EFFECTS, hint=_DISCARD_HINT)
def gradient_is_empty_at_step(run: Evidence, *, share: float = 0.5, min_steps: int = 2) -> Iterator[Finding]:
    """In a share of `share` of the steps, and at least `min_steps`, backward had filled a gradient that was empty again
    when the optimizer stepped."""
    for buffer, cleared, empty in _fates(run):
        wasted = buffer.written & empty & ~cleared
        count, total = len(np.unique(buffer.step[wasted])), len(buffer.step_seqs)
        if count >= max(min_steps, share * total):
            row = _row(run, buffer.seq[wasted][0])
            yield Finding.error(
                row.optimizer,
                f"In {count} of {total} steps, backward had filled {row.parameter}'s gradient but it was empty again "
                f"when {row.optimizer} stepped.",
                at=row,
                location=_line(run, row),
                evidence={"empty_steps": count, "steps": total},
            )


@rule("gradients-discarded", needs=_DISCARD_NEEDS, explains=_DISCARD_EFFECTS, hint=_DISCARD_HINT)
def iterations_never_reach_a_step(run: Evidence, *, share: float = 0.25, min_iterations: int = 3) -> Iterator[Finding]:
    """All gradients of a share of `share` of the iterations, and at least `min_iterations`, were cleared before a step
    used them, as when an accumulating loop clears in every iteration. A GAN drops only part of an iteration's."""
    for row, count, total in _lost_groups(run, "moment"):
        if count >= max(min_iterations, share * total):
            yield Finding.error(
                row.optimizer,
                f"The gradients of {count} of {total} iterations were cleared before any step of {row.optimizer} used "
                "them.",
                at=row,
                location=_line(run, row),
                evidence={"lost_iterations": count, "iterations": total},
            )


@rule("gradients-discarded", needs=_DISCARD_NEEDS, explains=_DISCARD_EFFECTS, hint=_DISCARD_HINT)
def micro_batches_never_reach_a_step(run: Evidence, *, share: float = 0.45) -> Iterator[Finding]:
    """The step splits its batch, and the gradients of a share of `share` of the parts were cleared before the optimizer
    stepped. Adversarial training, SAM and gradient surgery also drop gradients, but of the same data or of other
    weights."""
    for row, count, total in _lost_groups(run, "backward"):
        if count >= share * total and _splits_batch(run, row):
            yield Finding.warning(
                row.optimizer,
                f"The gradients of {count} of {total} backward passes, each on a part of the batch, were cleared "
                f"before {row.optimizer} stepped.",
                at=row,
                location=_line(run, row),
                evidence={"lost_passes": count, "passes": total},
            )


def _splits_batch(run: Evidence, row: Row) -> bool:
    """Whether this iteration's backward passes saw different data, and the same weights."""
    moment = {"engine_id": row.engine_id, "engine_run": row.engine_run, "iteration": row.iteration}
    inputs = grouped(run.rows("layer_inputs", ["call_seq", "mean"], **moment), "call_seq")
    different_inputs = {tuple(layer.mean for layer in layers) for layers in inputs.values()}
    looks = run.rows("parameters", None, pc.field("in_graph").is_valid(), **moment)
    has_same_weights = len(grouped(looks, "model", "parameter", "fingerprint")) == len(
        grouped(looks, "model", "parameter")
    )
    return has_same_weights and 1 < len(different_inputs) == len(grouped(looks, "call_seq"))


_IDLE_EFFECTS = [
    *("scheduler-no-effect", "scheduler-wrong-cadence", "not-learning", "weights-not-moving"),
    *("evaluated-model-not-trained", "early-stopping-misfire"),
]
_IDLE_HINT = "Call step() on this optimizer after backward, and check the condition that guards it."


@rule("missing-optimizer-step", needs=Channel.OPTIM, explains=_IDLE_EFFECTS, hint=_IDLE_HINT)
def optimizer_never_steps(run: Evidence, *, min_passes: int = 4, min_passes_live: int = 256) -> Iterator[Finding]:
    """An optimizer never stepped in `min_passes` backward passes, and the parameters that it holds did not change. A
    run that has not ended may still be accumulating, and gets `min_passes_live`."""
    stepped = {row.key for row in run.parameters if row.optimizer_id in run.optimizers}
    still = run.unchanged(None) - stepped
    idle = [row for row in run.parameters if row.in_graph and row.optimizer_id is not None and row.key in still]
    for rows in grouped(idle, "optimizer_id").values():
        row = rows[0]
        passes = sum(training.backward_calls for training in run.all_trainings if training.engine_id == row.engine_id)
        if passes >= (min_passes_live if "unfinished" in run.outcomes else min_passes):
            yield Finding.error(
                row.optimizer,
                f"{row.optimizer} never stepped in {passes} backward passes, so {listing(run.names(rows))} did not "
                "change.",
                at=row,
                location=_line(run, row),
                evidence={"backward_passes": passes},
            )


@rule("missing-optimizer-step", needs=Channel.OPTIM, explains=_IDLE_EFFECTS, hint=_IDLE_HINT)
def optimizer_stops_stepping(run: Evidence, *, share: float = 0.8, min_passes: int = 16) -> Iterator[Finding]:
    """No optimizer stepped in the last backward passes: a share of `share` of all, and at least `min_passes`."""
    last_step = max((run.optimizer_steps(optimizer_id).seq[-1] for optimizer_id in run.optimizers), default=None)
    for buffer in _buffers(run):
        after = buffer.seq[buffer.written & (buffer.seq > last_step)]
        if buffer.step_seqs[-1] == last_step and len(after) >= max(min_passes, share * len(buffer.seq)):
            row, steps = _row(run, after[0]), len(buffer.step_seqs)
            yield Finding.error(
                row.optimizer,
                f"{row.optimizer} took {plural(steps, 'step')}, and then none in {len(after)} further backward passes.",
                at=row,
                location=run.step_location(row.optimizer_id) or _line(run, row),
                evidence={"steps": steps, "backward_passes_after": len(after)},
            )
