"""Parameters that training does not reach."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from event_recorder.checks import EngineRun, Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.evidence import ParameterKey, last_weight
from event_recorder.text import listing, plural
from event_recorder.views.curves import joined
from event_recorder.views.gradients import gradient_totals


@view
def _unheld(run: Evidence, training: EngineRun) -> list[Row]:
    """The first row of each parameter that got gradients in this run, has no optimizer, and did not change."""
    if not run.optimizers and all(row.optimizer_id is None for row in run.parameters):
        return []  # nothing is being trained: saliency, an attack
    looks = run.parameters_of(training)
    held = [row for row in looks if row.optimizer_id is not None]
    still = run.unchanged(training) - {row.key for row in held}
    rows = [own[0] for key, own in grouped((row for row in looks if row.in_graph), "key").items() if key in still]
    if not any(row.in_graph for row in held):  # such a phase trains nothing at all
        return rows
    return [row for row in rows if not _is_trained_in_another_phase(run, row)]


def _is_trained_in_another_phase(run: Evidence, row: Row) -> bool:
    """Whether an optimizer left these very weights, or took them up later. A rebuilt model has only the same names."""
    held = _held_rows(run).get(row.key, [])
    before = [other for other in held if other.seq < row.seq][-1:]
    after = [other for other in held if other.seq > row.seq][:1]
    return any(other.fingerprint == row.fingerprint for other in before + after)


@view
def _held_rows(run: Evidence) -> dict[ParameterKey, list[Row]]:
    return grouped((row for row in run.parameters if row.optimizer_id is not None), "key")


@rule("parameter-not-in-optimizer")
def parameter_has_no_optimizer(run: Evidence) -> Iterator[Finding]:
    """The loss depends on a parameter that no optimizer holds and that never changed, as when it is replaced after the
    optimizer was made. It is an error for a layer that the model's `parameters()` does not yield, which is not saved
    or moved to the device either. A module in eval mode, like a teacher, is fine."""
    for training in run.trainings:
        for rows in grouped((row for row in _unheld(run, training) if row.training is not False), "model").values():
            names = run.names(rows)
            message = f"{plural(len(names), 'parameter')} got gradients but never changed, as no optimizer holds them: "
            message += f"{listing(names, 8)}."
            made = (row.location for row in reversed(run.parameters) if row.location and row.seq <= rows[-1].seq)
            stepping = (
                run.optimizer_location(number) for number in run.optimizers if run.steps_in(number, training).seq.size
            )
            finding = Finding.warning(listing(names), message, at=rows[0], location=next(chain(stepping, made), None))
            if any(row.registered is False for row in rows):
                hint = "These layers sit in a plain list or dict; use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
                finding = replace(finding, severity="error", hint=hint)
            yield finding


@rule("detached-graph")
def parameter_gets_no_gradient(run: Evidence, *, min_steps: int = 3) -> Iterator[Finding]:
    """A trainable parameter had no gradient in any of at least `min_steps` steps, and never changed. One whose module
    is in eval mode is fine, and so is one that changes by other means, as a moving average does."""
    fine = {row.key for row in run.parameters if row.in_graph} | {
        row.key for row in gradient_totals(run) if row.received
    }
    fine |= {row.key for row in run.parameters} - run.unchanged(None)
    fine |= {key for key, rows in grouped(run.parameters, "key").items() if all(row.training is False for row in rows)}
    cut = [
        row for row in gradient_totals(run) if row.numel and (row.trainable or 0) >= min_steps and row.key not in fine
    ]
    if unheld_models := {row.model for training in run.trainings for row in _unheld(run, training)}:
        # What the optimizer holds in their place has been replaced, not cut off.
        cut = [row for row in cut if row.model in unheld_models - {None}]
    for rows in grouped(cut, "model").values():
        names = run.names(rows)
        message = (
            f"The loss does not depend on {plural(len(names), 'trainable parameter')}, which had no gradient in "
            f"{rows[0].trainable} steps: {listing(names, 8)}."
        )
        yield Finding.warning(
            listing(names), message, at=rows[0], location=run.optimizer_location(rows[0].optimizer_id)
        )


@rule("dead-relu")
def gradient_is_zero_behind_rectifier(
    run: Evidence, *, share: float = 0.25, min_steps: int = 8, enough_steps: int = 200
) -> Iterator[Finding]:
    """A whole layer behind a ReLU or clamp had a gradient of exactly zero in the last steps: a share of `share` of
    them or `enough_steps`, and at least `min_steps`. It cannot recover. A hinge loss that has reached zero is fine."""
    rectified = {row.key: row.rectified for row in run.parameters if row.in_graph is not None}
    received = (row for row in gradient_totals(run) if row.received and row.numel)
    for optimizer_id, rows in grouped(received, "optimizer_id").items():
        steps = joined(curve for (owner, _), curve in run.gradient_norms.items() if owner == optimizer_id).seq
        limit = max(min_steps, min(share * len(steps), enough_steps))
        # A bias alone may cancel out, as in the difference of two embeddings.
        living = {_layer(row) for row in rows if len(steps) - np.searchsorted(steps, row.last_nonzero, "right") < limit}
        dead = [row for row in rows if rectified.get(row.key) and _layer(row) not in living]
        if not any(row.numel > 1 for row in dead):  # a single number, such as a quantiser's range, is no layer
            continue
        since = steps[steps > dead[-1].last_nonzero]
        first = run.row_at("grad_stats", since[0])
        training = run.run_of(first)
        is_in_use = run.first("grad_stats", [], call_seq=int(steps[-1]), parameter=dead[-1].parameter, has_grad=True)
        if is_in_use and training and not run.is_rate_search(training) and run.loss(training).values[-1:].all():
            subject = last_weight(run.names(dead))
            message = (
                f"The ReLU or clamp after {subject} passes nothing: {listing(run.names(dead), 8)} had a gradient of "
                f"exactly zero in the last {len(since)} of {len(steps)} steps."
            )
            yield Finding.error(subject, message, at=first, location=run.optimizer_location(optimizer_id))


def _layer(row: Row) -> tuple[str | None, str]:
    return row.model, row.parameter.rpartition(".")[0] or row.parameter
