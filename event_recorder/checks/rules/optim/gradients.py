"""Gradients that are stale, thrown away or never applied."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.evidence import IN_ENGINE
from event_recorder.text import listing, plural
from event_recorder.views.optimizers import updates


@view
def _buffers(run: Evidence) -> list[Row]:
    """Each watched parameter of an optimizer that stepped: its `label`, and arrays over the backward passes.

    `step` counts the optimizer's steps before the pass. The gradient that the pass left was `cleared` before a later
    pass of the same step, or was `empty` at the step. Only steps of which every pass was recorded are there.
    """
    known = IN_ENGINE & pc.field("held").is_valid() & pc.field("written").is_valid()
    columns = ["seq", "engine_id", "engine_run", "iteration", "held", "written"]
    plain_steps = run.arrays("steps", ["seq"], detailed=False).seq
    is_blank = ~pc.field("has_grad") | (pc.field("norm") == 0)
    found = []
    for label in run.totals("grad_buffers", ["optimizer_id", "model", "parameter"]):
        if label.optimizer_id in run.optimizers:
            steps = run.optimizer_steps(label.optimizer_id).seq
            rows = run.arrays("grad_buffers", columns, known, **vars(label))
            is_whole = ~np.isin(np.searchsorted(steps, rows.seq), np.searchsorted(steps, plain_steps))
            buffer = Row(label=label, **{name: values[is_whole] for name, values in vars(rows).items()})
            buffer.step = np.searchsorted(steps, buffer.seq)
            clearings = np.cumsum(~buffer.held)
            buffer.cleared = clearings < clearings[np.searchsorted(buffer.step, buffer.step, "right") - 1]
            blanks = run.arrays("grad_stats", ["seq"], is_blank, **vars(label)).seq
            buffer.empty = np.isin(buffer.step, np.searchsorted(steps, blanks) - 1)
            found.append(buffer)
    return found


def _fault(run: Evidence, subject: str, message: str, seq: int) -> Finding:
    """At the backward pass of a row of `grad_buffers`."""
    row = run.row_at("grad_buffers", seq)
    return Finding.error(subject, message, at=row, location=run.backward_location(row))


@rule("missing-zero-grad")
def gradient_is_kept_after_step(run: Evidence, *, share: float = 0.5, min_steps: int = 2) -> Iterator[Finding]:
    """After a share of `share` of an optimizer's steps, and at least `min_steps`, a gradient was still there at every
    backward pass before the next step. Each step then applies the sum of all earlier gradients. Two parameters of each
    optimizer are watched."""
    stale = []
    for buffer in _buffers(run):
        steps = np.unique(buffer.step[buffer.step > 0])
        kept = np.setdiff1d(steps, buffer.step[~buffer.held])
        if len(kept) >= max(min_steps, share * len(steps)):
            first = buffer.seq[buffer.step == kept[0]][0]
            stale.append(Row(**vars(buffer.label), seq=first, share=f"{len(kept)} of {len(steps)}"))
    for optimizer_id, rows in grouped(stale, "optimizer_id").items():
        names = listing(run.names(rows))
        message = (
            f"After {rows[0].share} steps of {run.optimizers[optimizer_id]}, {names} kept the old gradient, and the "
            "next backward pass added to it."
        )
        yield _fault(run, names, message, rows[0].seq)


@rule("missing-zero-grad")
def gradient_is_kept_after_update_by_hand(run: Evidence, *, min_passes: int = 16) -> Iterator[Finding]:
    """A run changes the weights without an optimizer, and each of its first backward passes, `min_passes` at least,
    added to the gradient of the pass before. One update at the very end may well be meant to use the sum."""
    for training in (one for one in run.trainings if not one.optimizer_steps):
        rows = run.rows("grad_buffers", None, training.where, optimizer_id=None)
        if len(rows) >= min_passes and all(row.held for row in rows[1:]):
            (name,) = run.names(rows[:1])
            looks = {one.fingerprint for one in run.parameters_of(training) if one.parameter == rows[0].parameter}
            if len(looks - {None}) > 2:
                message = (
                    f"{name} is updated by hand, and its gradient was never cleared in {len(rows)} backward passes."
                )
                yield _fault(run, name, message, rows[1].seq)


@rule("gradients-discarded")
def iterations_never_reach_a_step(run: Evidence, *, share: float = 0.25, min_iterations: int = 3) -> Iterator[Finding]:
    """All gradients of a share of `share` of the iterations, and at least `min_iterations`, were cleared before a step
    used them: between backward and the step, or in each iteration of an accumulating loop. A GAN drops only part of an
    iteration's."""
    #: By engine, run and iteration: the first pass that wrote a gradient, or None if any gradient reached a step.
    lost: dict[int, dict[tuple[int, int], int | None]] = {}
    for buffer in _buffers(run):
        columns = buffer.engine_id, buffer.engine_run, buffer.iteration, buffer.seq, buffer.cleared | buffer.empty
        for engine_id, *moment, seq, is_lost in np.column_stack(columns)[buffer.written].tolist():
            own = lost.setdefault(engine_id, {})
            own[tuple(moment)] = own.get(tuple(moment), seq) if is_lost else None
    for own in (own for engine_id, own in lost.items() if engine_id in run.trainers):
        seqs = list(filter(None, own.values()))
        if len(seqs) >= max(min_iterations, share * len(own)) and (row := run.row_at("grad_buffers", min(seqs))):
            message = (
                f"The gradients of {len(seqs)} of {len(own)} iterations were cleared before {row.optimizer} used them."
            )
            yield _fault(run, row.optimizer, message, row.seq)


@rule("missing-optimizer-step")
def optimizer_never_steps(run: Evidence, *, min_passes: int = 4, min_passes_live: int = 256) -> Iterator[Finding]:
    """An optimizer never stepped in `min_passes` backward passes, and the parameters that it holds did not change. A
    run that has not ended may still be accumulating, and gets `min_passes_live`."""
    still = run.unchanged(None) - {row.key for row in run.parameters if row.optimizer_id in run.optimizers}
    idle = [row for row in run.parameters if row.in_graph and row.optimizer_id is not None and row.key in still]
    for row, *others in grouped(idle, "optimizer_id").values():
        passes = sum(training.backward_calls for training in run.all_trainings if training.engine_id == row.engine_id)
        if passes >= (min_passes_live if "unfinished" in run.outcomes else min_passes):
            names = listing(run.names([row, *others]))
            message = f"{row.optimizer} never stepped in {passes} backward passes, so {names} did not change."
            yield Finding.error(row.optimizer, message, at=row, location=run.backward_location(row))


@rule("missing-optimizer-step")
def optimizer_stops_stepping(run: Evidence, *, share: float = 0.8, min_passes: int = 16) -> Iterator[Finding]:
    """No optimizer stepped in the last backward passes of a run: a share of `share` of all, and at least
    `min_passes`."""
    for training in (one for one in run.trainings if one.optimizer_steps):
        steps = updates(run)[training.key]
        after = run.arrays("backward_calls", ["seq"], training.where & (pc.field("seq") > int(steps.seq[-1]))).seq
        if len(after) >= max(min_passes, share * training.backward_calls):
            optimizer_id = int(steps.optimizer_id[-1])
            name = run.optimizers[optimizer_id]
            message = f"{name} took {plural(len(steps.seq), 'step')}, and then none in {len(after)} backward passes."
            at = run.row_at("backward_calls", after[0])
            yield Finding.error(name, message, at=at, location=run.step_location(optimizer_id))
