"""NaN and infinity, and where they were born."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, rule, view
from event_recorder.checks.evidence import SCALAR_OUTPUT, last_weight
from event_recorder.checks.samples import (
    data_location,
    indices_of_step,
    leaf_name,
)
from event_recorder.text import listing
from event_recorder.views.gradients import gradient_norm

_BROKEN = pc.field("nonfinite") > 0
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
#: By a birthplace's `cause`, and for the backward pass.
_ACCOUNTS = {
    "backward": "It was born in the derivative of {operation}{in_layer}.",
    "operation": "It was born in {operation}{in_layer}, from values of {detail}.",
    "line": "It was born on this line{in_layer}, in {detail}.",
    "parameter": "The parameter {detail} was not finite when {operation}{in_layer} used it.",
    "constant": "It entered {operation}{in_layer} in a value that has no gradient.",
    "earlier": "It first shows in the result of {operation}{in_layer}.",
}


@dataclass(frozen=True)
class _Outbreak:
    """The run's first loss, gradient or metric that is NaN or infinite. Batches and logits may hold those as masks."""

    place: Literal["loss", "gradient", "metric"]
    row: Row
    #: A filter for the rows of the steps that fed it.
    window: Any
    #: The leaf of a batch there that was not finite either.
    batch: Row | None
    #: The loss and the gradient norm in the steps before, as sentences.
    lead_up: str


@view
def _outbreak(run: Evidence) -> _Outbreak | None:
    gradient = run.first("grad_stats", ["call_seq"], _BROKEN)
    metric = run.first("metrics", ["name"], ~pc.is_finite(pc.field("value")))
    alarm = min(filter(None, (gradient, metric, *_broken_losses(run))), key=lambda row: row.seq, default=None)
    if alarm is None:
        return None
    if (own := run.run_of(alarm)) is None:
        return _Outbreak("gradient", alarm, pc.scalar(False), None, "")
    # What fed it: the rows since the optimizer's last step, or all that the metric sums up.
    steps = run.arrays("optimizer_steps", ["iteration"], own.where & (pc.field("iteration") < alarm.iteration))
    since = 0 if alarm is metric else int(steps.iteration.max(initial=0))
    window = own.where & (pc.field("iteration") > since) & (pc.field("iteration") <= alarm.iteration)
    # A leaf that held NaN before, and did no harm then, is a mask.
    of_batch = _BROKEN & (pc.field("source") == "batch") & (pc.field("engine_id") == own.engine_id)
    masks = {row.path for row in run.totals("tensors", ["path"], of_batch & (pc.field("iteration") <= since))}
    batch = next((row for row in run.rows("tensors", None, window & of_batch) if row.path not in masks), None)
    lead_up = ""
    for name, curve in (("Loss", run.loss(own)), ("Gradient norm", gradient_norm(run, own))):
        if len(before := curve.values[curve.iteration < alarm.iteration][-4:]):
            lead_up += f" {name} in the steps before: {', '.join(f'{value:.3g}' for value in before)}."
    loss = run.first("tensors", ["path"], window & SCALAR_OUTPUT & _BROKEN)
    if alarm is gradient and loss is None:  # the step need not return its loss
        loss = run.first("objectives", [], window & ~pc.is_finite(pc.field("value")))
    if loss is not None:
        return _Outbreak("loss", loss, window, batch, lead_up)
    return _Outbreak("metric" if alarm is metric else "gradient", alarm, window, batch, lead_up)


def _broken_losses(run: Evidence) -> Iterator[Row | None]:
    if run.first("tensors", [], SCALAR_OUTPUT & _BROKEN) is not None:
        for engine_id in run.engines:
            path = run.loss_path(engine_id)
            yield run.first("tensors", ["path"], SCALAR_OUTPUT & _BROKEN, engine_id=engine_id, path=path)


@rule("non-finite", root=True, hint="Look for a division by zero or missing values in preprocessing.")
def batch_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """A loss, gradient or metric became NaN or infinite, and the batch that fed it already was. Masks in a batch
    raise no alarm by themselves."""
    if (outbreak := _outbreak(run)) and (row := outbreak.batch):
        leaf = leaf_name(row.path)
        message = f"The data is to blame: {leaf} came with {row.nonfinite} NaN or infinite values."
        message += indices_of_step(run, row, nonfinite=True) + outbreak.lead_up
        hint = f"{batch_is_not_finite.hint} IGNITE_DEV_DEBUG_SAVE={row.iteration} saves the batch."
        yield Finding.error(leaf, message, at=row, location=data_location(run, row), hint=hint)


def _located(run: Evidence, outbreak: _Outbreak, direction: str, subject: str, message: str, step: Row) -> Finding:
    """A finding that tells where the NaN of this step was born, as exactly as the recording does."""
    hint = f"Record again with IGNITE_DEV_DEBUG_INSPECT={step.iteration}, which names the operation and its line."
    origin = run.first("nonfinite_origins", None, outbreak.window, direction=direction)
    if origin is not None:
        layer = origin.layer or origin.model
        account = _ACCOUNTS["backward" if direction == "backward" else origin.cause]
        if not origin.detail:
            account = re.sub(r", [^,]*\{detail}|\{detail} ", "", account)
        message += " " + account.format(**vars(origin), in_layer=f" in {layer}" if layer else "")
        remedy = next((text for names, text in _REMEDIES.items() if origin.operation in names), _GENERAL_REMEDY)
        if origin.cause == "parameter":
            hint = "Look at how it was initialised or loaded, and at the optimizer's last step."
        elif origin.cause in ("operation", "line"):
            hint = remedy
    elif layers := run.rows("layers", None, outbreak.window & _BROKEN):
        # An outer module's row comes before those of the modules inside it.
        origin = next((outer for outer, inner in pairwise(layers) if inner.depth <= outer.depth), layers[-1])
        message += f" It first shows in {origin.layer or origin.model}."
    message += indices_of_step(run, step) + outbreak.lead_up
    location = run.backward_location(step) if origin is None else origin.location
    return Finding.error(subject, message, at=outbreak.row, location=location, hint=hint)


@rule("non-finite")
def forward_pass_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """The loss became NaN or infinite from a finite batch. The finding names the operation, layer and line where that
    began, or else the command that will."""
    if (outbreak := _outbreak(run)) and outbreak.place == "loss" and not outbreak.batch:
        subject = leaf_name(outbreak.row.path, "output") if hasattr(outbreak.row, "path") else "loss"
        message = f"The forward pass made {subject} NaN or infinite from a finite batch."
        yield _located(run, outbreak, "forward", subject, message, outbreak.row)


@rule("non-finite")
def backward_pass_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """Gradients became NaN or infinite from a finite batch and loss, as they do at `sqrt(0)`."""
    if (outbreak := _outbreak(run)) and outbreak.place == "gradient" and not outbreak.batch:
        names = run.names(run.rows("grad_stats", None, _BROKEN, call_seq=outbreak.row.call_seq))
        message = f"The backward pass made NaN or infinite gradients from a finite loss, in {listing(names, 8)}."
        yield _located(run, outbreak, "backward", last_weight(names), message, outbreak.row)


@rule("non-finite")
def metric_is_not_finite(run: Evidence) -> Iterator[Finding]:
    """A metric is NaN or infinite. It is a note unless the outputs that it sums up were too, since a score such as
    precision is undefined for a class that never occurs."""
    if (outbreak := _outbreak(run)) and outbreak.place == "metric" and not outbreak.batch:
        subject = f"metrics.{outbreak.row.name}"
        message = f"The metric {outbreak.row.name} is NaN or infinite."
        if output := run.first("tensors", ["path"], _BROKEN & outbreak.window, source="output"):
            message += f" So was {leaf_name(output.path, 'output')} at {output.engine}'s iteration {output.iteration}."
            yield replace(_located(run, outbreak, "forward", subject, message, output), severity="warning")
        else:
            yield Finding.note(subject, message, at=outbreak.row, hint="See whether it divides by a count of zero.")
