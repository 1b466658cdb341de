"""Parameters that training does not reach."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.checks.evidence import EngineRun, Evidence, ParameterKey, last_weight, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_EFFECTS = ["not-learning", "weights-not-moving", "evaluated-model-not-trained"]


@view
def gradient_totals(run: Evidence) -> list[Row]:
    """A row for each parameter of each optimizer, in the optimizers' order.

    It counts the steps at which it was `trainable` and `received` a gradient, and has the `seq` of the last at which
    that was zero, and non-zero.
    """

    def seq_where(condition: Any) -> Any:
        return pc.if_else(condition, pc.field("seq"), pa.scalar(-1))

    rows = run.totals(
        "grad_stats",
        ["engine", "optimizer", "optimizer_id", "model", "parameter"],
        pc.field("numel") > 0,
        ["norm"],
        seq=("seq", "min"),
        iteration=("root_iteration", "min"),
        numel=("numel", "max"),
        trainable=("requires_grad", "sum"),
        received=("has_grad", "sum"),
        last_zero=(seq_where(pc.field("norm") == 0), "max"),
        last_nonzero=(seq_where(pc.field("norm") != 0), "max"),
    )
    for row in rows:
        row.key = (row.model, row.parameter)
        row.last_zero, row.last_nonzero = row.last_zero or -1, row.last_nonzero or -1
    return sorted(rows, key=lambda row: row.seq)


@view
def _unheld(run: Evidence, training: EngineRun) -> list[Row]:
    """The first row of each parameter that got gradients in this run, has no optimizer, and did not change."""
    if not run.optimizers and all(row.optimizer_id is None for row in run.parameters):
        return []  # nothing is being trained: saliency, an attack
    looks = run.parameters_of(training)
    held = {row.key for row in looks if row.optimizer_id is not None}
    still = run.unchanged(training) - held
    first_rows = [
        rows[0] for key, rows in grouped((row for row in looks if row.in_graph), "key").items() if key in still
    ]
    return [row for row in first_rows if not _is_trained_in_another_phase(run, row)]


def _is_trained_in_another_phase(run: Evidence, row: Row) -> bool:
    """Whether an optimizer left these very weights, or took them up later. A rebuilt model has only the same names."""
    held = _held_rows(run).get(row.key, [])
    before = [other for other in held if other.seq < row.seq][-1:]
    after = [other for other in held if other.seq > row.seq][:1]
    return any(other.fingerprint == row.fingerprint for other in before + after)


@view
def _held_rows(run: Evidence) -> dict[ParameterKey, list[Row]]:
    return grouped((row for row in run.parameters if row.optimizer_id is not None), "key")


def _unheld_finding(run: Evidence, rows: list[Row], severity: Severity) -> Finding:
    names = run.names(rows)
    optimizers = (row.location for row in reversed(run.parameters) if row.location and row.seq <= rows[-1].seq)
    return Finding.of(
        severity,
        listing(names),
        f"{plural(len(names), 'parameter')} got gradients but never changed, as no optimizer holds them: "
        f"{listing(names, 8)}.",
        at=rows[0],
        location=next(optimizers, None) or next(filter(None, map(run.optimizer_location, run.optimizers)), None),
        evidence={"parameters": len(names)},
    )


def _unheld_by_model(run: Evidence) -> Iterator[list[Row]]:
    for training in run.trainings:
        yield from grouped(_unheld(run, training), "model").values()


@rule(
    "parameter-not-in-optimizer",
    needs=Channel.OPTIM,
    explains=_EFFECTS,
    hint=(
        "Build the optimizer after the model is complete and give it these parameters, or freeze them with "
        "requires_grad_(False)."
    ),
)
def parameter_has_no_optimizer(run: Evidence) -> Iterator[Finding]:
    """The loss depends on a parameter that no optimizer holds and that never changed, as when a layer or the whole
    model is replaced after the optimizer was made. It is a note if its module is in eval mode, like a teacher."""
    for rows in _unheld_by_model(run):
        if all(row.registered is not False for row in rows):
            learning = [row for row in rows if row.training is not False]
            yield _unheld_finding(run, learning or rows, "warning" if learning else "note")


@rule(
    "parameter-not-in-optimizer",
    needs=Channel.OPTIM,
    explains=_EFFECTS,
    hint="These layers sit in a plain list or dict; use nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
)
def layer_is_not_registered(run: Evidence) -> Iterator[Finding]:
    """The loss depends on a layer that the model's `parameters()` does not yield, so that it is not trained, saved
    or moved to the device."""
    for rows in _unheld_by_model(run):
        if any(row.registered is False for row in rows):
            yield _unheld_finding(run, [row for row in rows if row.training is not False] or rows, "error")


@rule(
    "detached-graph",
    needs=Channel.OPTIM | Channel.GRADS,
    explains=_EFFECTS,
    hint=(
        "Look for detach(), item(), .data, torch.tensor(...), no_grad or a trip through numpy on their way to the "
        "loss. If they are unused, remove or freeze them."
    ),
)
def parameter_gets_no_gradient(run: Evidence, *, min_steps: int = 3) -> Iterator[Finding]:
    """A trainable parameter had no gradient in any of at least `min_steps` steps, and never changed. It is a note if
    its module is in eval mode. One that changes by other means, as a moving average does, is fine."""
    totals = gradient_totals(run)
    reached = {row.key for row in run.parameters if row.in_graph} | {row.key for row in totals if row.received}
    changing = {row.key for row in run.parameters} - run.unchanged(None)
    fine = reached | changing
    cut = [row for row in totals if (row.trainable or 0) >= min_steps and row.key not in fine]
    if unheld_models := {rows[0].model for rows in _unheld_by_model(run)}:
        # What the optimizer holds in their place has been replaced, not cut off.
        cut = [row for row in cut if row.model in unheld_models - {None}]
    in_eval_mode = {row.key for row in run.parameters} - {
        row.key for row in run.parameters if row.training is not False
    }
    for rows in grouped(cut, "model").values():
        names, row = run.names(rows), rows[0]
        yield Finding.of(
            "note" if all(one.key in in_eval_mode for one in rows) else "warning",
            listing(names),
            f"The loss does not depend on {plural(len(names), 'trainable parameter')}, which had no gradient in "
            f"{row.trainable} steps: {listing(names, 8)}.",
            at=row,
            location=run.optimizer_location(row.optimizer_id),
            evidence={"parameters": len(names), "steps": row.trainable},
        )


@rule(
    "dead-relu",
    needs=Channel.OPTIM | Channel.GRADS,
    explains=["not-learning", "weights-not-moving", "evaluated-model-not-trained"],
    hint=(
        "Lower the learning rate, check the initialisation and biases, or use LeakyReLU, GELU or Softplus. An output "
        "layer rarely wants a ReLU."
    ),
)
def gradient_is_zero_behind_rectifier(
    run: Evidence, *, share: float = 0.25, min_steps: int = 8, enough_steps: int = 200
) -> Iterator[Finding]:
    """A whole layer behind a ReLU or clamp had a gradient of exactly zero in the last steps: a share of `share` of
    them or `enough_steps`, and at least `min_steps`. It cannot recover. A hinge loss that has reached zero is fine."""
    rectified = {row.key: row.rectified for row in run.parameters if row.in_graph is not None}
    received = [row for row in gradient_totals(run) if row.received]
    for optimizer_id, rows in grouped(received, "optimizer_id").items():
        silent = [row for row in rows if row.last_zero > row.last_nonzero]
        if not silent:
            continue
        curves = [curve for (owner, _), curve in run.gradient_norms.items() if owner == optimizer_id]
        steps = np.sort(np.concatenate([curve.seq for curve in curves]))
        limit = max(min_steps, min(share * len(steps), enough_steps))
        dead = [row for row in silent if row.last_zero >= steps[-1] and (steps > row.last_nonzero).sum() >= limit]
        dead_keys = {row.key for row in dead}
        # A bias alone may cancel out, as in the difference of two embeddings.
        living_layers = {_layer(row) for row in rows if row.key not in dead_keys}
        behind = [row for row in dead if rectified.get(row.key) and _layer(row) not in living_layers]
        if not any(row.numel > 1 for row in behind):  # a single number, such as a quantiser's range, is no layer
            continue
        since = steps[steps > behind[-1].last_nonzero]
        first = run.row_at("grad_stats", since[0])
        training = run.run_of(first)
        if run.is_rate_search(training) or (training and (run.loss(training).values[-1:] == 0).any()):
            continue
        subject = last_weight(run.names(behind))
        yield Finding.error(
            subject,
            f"The ReLU or clamp after {subject} passes nothing: {listing(run.names(dead), 8)} had a gradient of "
            f"exactly zero in the last {len(since)} of {len(steps)} steps.",
            at=first,
            location=run.optimizer_location(optimizer_id),
            evidence={"steps_without_gradient": len(since), "steps": len(steps)},
        )


def _layer(row: Row) -> tuple[str | None, str]:
    return row.model, row.parameter.rpartition(".")[0] or row.parameter
