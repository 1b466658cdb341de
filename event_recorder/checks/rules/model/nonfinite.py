"""NaN and infinity, and where they were born."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import pyarrow.compute as pc

from event_recorder.checks.evidence import SCALAR_OUTPUT, EngineRun, Evidence, last_weight, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.optim.numerics import gradients_of_step
from event_recorder.checks.samples import data_location, indices_of_nonfinite, indices_of_step
from event_recorder.schema import Channel
from event_recorder.text import listing, short_location
from event_recorder.views.tables import Row

_BROKEN = pc.field("nonfinite") > 0
_NAN_NEEDS = Channel.DATA | Channel.OUTPUT | Channel.GRADS
_NAN_EFFECTS = [
    *("amp-steps-skipped", "dead-relu", "early-stopping-misfire", "rank-divergence", "handler-never-fires"),
    *("not-learning", "weights-not-moving", "run-failed"),
]
_INSPECT_HINT = "Record again with IGNITE_DEV_DEBUG_INSPECT set to its iteration, which names the operation and line."
_REMEDIES = {
    ("Log", "Log2", "Log10", "Log1P", "Logit", "Xlogy"): (
        "Keep the logarithm's argument above 0 with clamp(min=1e-8), or use log_softmax or logsigmoid."
    ),
    ("Sqrt", "Rsqrt", "Pow", "Std", "StdMean"): "Keep what is under the root above 0, as in (x + 1e-8).sqrt().",
    ("Div", "Reciprocal"): "Keep the divisor away from 0, as with clamp(min=1e-8).",
    ("Exp", "Expm1"): "Bound the exponent, or use softmax, logsumexp or softplus, which do not overflow.",
    ("Acos", "Asin", "Atanh", "Erfinv"): "Clamp the argument to just inside -1 and 1.",
    ("Softmax", "LogSoftmax"): "See that no row is masked whole, or mask with a large finite number instead of -inf.",
    ("NllLoss", "NllLoss2D"): "A mean over no targets is NaN: skip a batch whose targets are all ignored.",
    ("Mean",): "The mean of nothing is NaN: see that the selection before it is not empty.",
}
_GENERAL_REMEDY = "Look there for a division by zero, the logarithm or root of zero, or an overflow."


@dataclass(frozen=True)
class _Outbreak:
    """The earliest place where the run's first NaN or infinity shows."""

    place: Literal["batch", "output", "loss", "gradient", "metric"]
    row: Row
    #: The loss and the gradient norm in the steps before, as sentences.
    lead_up: str
    #: A filter for the rows of the steps that fed it.
    window: Any


@view
def _outbreak(run: Evidence) -> _Outbreak | None:
    """Only a loss, gradient or metric raises the alarm: batches and logits may hold NaN and -inf as masks."""
    gradient = run.first("grad_stats", ["timestamp"], _BROKEN)
    metric = run.first("metrics", ["name"], ~pc.is_finite(pc.field("value")))
    alarms = [row for row in (gradient, metric, *_broken_losses(run)) if row is not None]
    if not alarms:
        return None
    alarm = min(alarms, key=lambda row: row.seq)
    engine_run = run.run_of(alarm)
    lead_up = _lead_up(run, engine_run, alarm)
    window = pc.scalar(False)
    if engine_run is not None:
        # What fed it: the rows since the optimizer's last step, or all that the metric sums up.
        since = 0 if alarm is metric else _last_step_before(run, engine_run, alarm)
        window = engine_run.where & (pc.field("iteration") > since) & (pc.field("iteration") <= alarm.iteration)
        if batch := _newly_broken_batch(run, engine_run, window, since):
            return _Outbreak("batch", batch, lead_up, window)
        if output := run.first("tensors", ["path"], window & SCALAR_OUTPUT & _BROKEN):
            return _Outbreak("output", output, lead_up, window)
        if alarm is gradient and (origin := run.first("nonfinite_origins", [], window, direction="forward")):
            return _Outbreak("loss", origin, lead_up, window)  # a loss that the step does not return
    return _Outbreak("metric" if alarm is metric else "gradient", alarm, lead_up, window)


def _broken_losses(run: Evidence) -> Iterator[Row | None]:
    if run.first("tensors", [], SCALAR_OUTPUT & _BROKEN) is not None:
        for engine_id in run.engines:
            path = run.loss_path(engine_id)
            yield run.first("tensors", ["path"], SCALAR_OUTPUT & _BROKEN, engine_id=engine_id, path=path)


def _last_step_before(run: Evidence, engine_run: EngineRun, alarm: Row) -> int:
    earlier = engine_run.where & (pc.field("iteration") < alarm.iteration)
    return int(run.arrays("optimizer_steps", ["iteration"], earlier).iteration.max(initial=0))


def _newly_broken_batch(run: Evidence, engine_run: EngineRun, window: Any, since: int) -> Row | None:
    """A leaf that held NaN before, and did no harm then, is a mask."""
    broken = _BROKEN & (pc.field("source") == "batch")
    harmless = broken & (pc.field("engine_id") == engine_run.engine_id) & (pc.field("iteration") <= since)
    masks = {row.path for row in run.totals("tensors", ["path"], harmless, leaves=("seq", "count"))}
    if masks:
        broken &= ~pc.field("path").isin(sorted(masks))
    return run.first("tensors", ["path", "nonfinite"], window & broken)


def _lead_up(run: Evidence, engine_run: EngineRun | None, alarm: Row) -> str:
    if engine_run is None:
        return ""
    norms = [curve for (_, owner), curve in run.gradient_norms.items() if owner is engine_run]
    text = ""
    for name, curve in zip(("Loss", "Gradient norm"), (run.loss(engine_run), *norms), strict=False):
        if len(before := curve.values[curve.iteration < alarm.iteration][-4:]):
            text += f" {name} in the steps before: {', '.join(f'{value:.3g}' for value in before)}."
    return text


def _leaf(source: str, row: Row) -> str:
    return f"{source}.{row.path}".rstrip(".")


@rule(
    "non-finite",
    needs=_NAN_NEEDS,
    explains=_NAN_EFFECTS,
    root=True,
    hint="Look for a division by zero or missing values in preprocessing.",
)
def batch_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """A loss, gradient or metric became NaN or infinite, and the batch that fed it already was. Masks in a batch
    raise no alarm by themselves."""
    if (outbreak := _outbreak(run)) and outbreak.place == "batch":
        row, leaf = outbreak.row, _leaf("batch", outbreak.row)
        yield Finding.error(
            leaf,
            f"The data is to blame: {leaf} came with {row.nonfinite} NaN or infinite values."
            f"{indices_of_nonfinite(run, row)}{outbreak.lead_up}",
            at=row,
            location=data_location(run, row),
            hint=f"{batch_is_not_finite.hint} IGNITE_DEV_DEBUG_SAVE={row.iteration} saves the batch.",
            evidence={"nonfinite": row.nonfinite},
        )


@dataclass(frozen=True)
class _Birthplace:
    #: Sentences for the message.
    account: str
    location: str | None
    hint: str


def _remedy(operation: str | None) -> str:
    return next((remedy for operations, remedy in _REMEDIES.items() if operation in operations), _GENERAL_REMEDY)


def _to_settle(row: Row) -> str:
    return f"Record again with IGNITE_DEV_DEBUG_INSPECT={row.iteration}, which names the operation and its line."


def _in_layer(row: Row) -> str:
    return f" in {row.layer or row.model}" if row.layer or row.model else ""


def _birthplace(run: Evidence, outbreak: _Outbreak, direction: str, parameters: Collection[str] = ()) -> _Birthplace:
    """As exactly as the recording tells. `parameters` are those whose gradients are not finite."""
    if origin := run.first("nonfinite_origins", None, outbreak.window, direction=direction):
        return _as_recorded(origin)
    layers = run.rows("layers", ["model", "layer", "depth", "location"], outbreak.window & _BROKEN)
    if layers and direction == "forward":
        # An outer module's row comes before those of the modules inside it.
        layer = next((outer for outer, inner in pairwise(layers) if inner.depth <= outer.depth), layers[-1])
        return _Birthplace(f" It first shows{_in_layer(layer)}.", layer.location, _to_settle(outbreak.row))
    suspects = run.rows("singular_operations", engine_id=outbreak.row.engine_id)
    suspects = [row for row in suspects if not parameters or row.parameter in (None, *parameters)]
    places = {row.location for row in suspects}
    names = listing(f"{row.operation} at {short_location(row.location or '?')}" for row in suspects)
    account = f" The operations that can make one there: {names}." if suspects else ""
    return _Birthplace(account, places.pop() if len(places) == 1 else None, _to_settle(outbreak.row))


def _as_recorded(origin: Row) -> _Birthplace:
    operation = f"{origin.operation}{_in_layer(origin)}"
    hint = _remedy(origin.operation)
    if origin.direction == "backward":
        account = f"It was born in the derivative of {operation}."
    elif origin.cause == "operation":
        account = f"It was born in {operation}" + (f", from values of {origin.detail}." if origin.detail else ".")
    elif origin.cause == "line":
        account = f"It was born on this line{_in_layer(origin)}" + (f", in {origin.detail}." if origin.detail else ".")
    elif origin.cause == "parameter":
        account = f"The parameter {origin.detail or ''} was not finite when {operation} used it."
        hint = "Look at how it was initialised or loaded, and at the optimizer's last step."
    elif origin.cause == "constant":
        account = f"It entered {operation} in {origin.detail or 'a value'}, which has no gradient."
        hint = _GENERAL_REMEDY if origin.detail else f"{_GENERAL_REMEDY} {_to_settle(origin)}"
    else:
        account = f"It first shows in the result of {operation}."
        hint = f"{hint} {_to_settle(origin)}"
    return _Birthplace(f" {account}", origin.location, hint)


@rule("non-finite", needs=_NAN_NEEDS, explains=_NAN_EFFECTS, hint=_INSPECT_HINT)
def forward_pass_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """The loss became NaN or infinite from a finite batch. The finding names the operation, layer and line where that
    began, or else the command that will."""
    if (outbreak := _outbreak(run)) and outbreak.place in ("output", "loss"):
        subject = _leaf("output", outbreak.row) if outbreak.place == "output" else "loss"
        born = _birthplace(run, outbreak, "forward")
        message = (
            f"The forward pass made {subject} NaN or infinite from a finite batch.{born.account}"
            f"{indices_of_step(run, outbreak.row)}{outbreak.lead_up}"
        )
        yield Finding.error(subject, message, at=outbreak.row, location=born.location, hint=born.hint)


@rule("non-finite", needs=_NAN_NEEDS, explains=_NAN_EFFECTS, hint=_INSPECT_HINT)
def backward_pass_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """Gradients became NaN or infinite from a finite batch and loss, as they do at `sqrt(0)`."""
    if (outbreak := _outbreak(run)) and outbreak.place == "gradient":
        broken = [row for row in gradients_of_step(run, outbreak.row.seq) if row.nonfinite]
        names = run.names(broken)
        born = _birthplace(run, outbreak, "backward", {row.parameter for row in broken})
        yield Finding.error(
            last_weight(names),
            f"The backward pass made NaN or infinite gradients from a finite batch and output, in {listing(names, 8)}."
            f"{born.account}{indices_of_step(run, outbreak.row)}{outbreak.lead_up}",
            at=outbreak.row,
            location=born.location,
            hint=born.hint,
            evidence={"parameters": len(names)},
        )


@rule("non-finite", needs=_NAN_NEEDS, explains=["early-stopping-misfire"], hint=_INSPECT_HINT)
def metric_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """A metric is NaN or infinite. It is a note unless the outputs that it sums up were too, since a score such as
    precision is undefined for a class that never occurs."""
    if (outbreak := _outbreak(run)) and outbreak.place == "metric":
        metric = outbreak.row
        subject, message = f"metrics.{metric.name}", f"The metric {metric.name} is NaN or infinite."
        output = run.first("tensors", ["path"], _BROKEN & outbreak.window, source="output")
        if output is None:
            yield Finding.note(subject, message, at=metric, hint="See whether it divides by a count that is zero.")
        else:
            born = _birthplace(run, replace(outbreak, row=output), "forward")
            message += f" So was {_leaf('output', output)} at {output.engine}'s iteration {output.iteration}."
            yield Finding.warning(subject, message + born.account, at=metric, location=born.location, hint=born.hint)
