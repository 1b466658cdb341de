"""Losses that are given the wrong kind of prediction, or predictions and targets that do not line up."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.samples import (
    first_where,
    is_above,
    is_below,
    loss_calls,
)

#: bfloat16 sums probabilities to within this of 1.
_TOLERANCE = 0.02
_SOFTMAXES = ("Softmax", "LogSoftmax")
_SQUASHING = {"Softmax": _SOFTMAXES, "Sigmoid": ("Sigmoid", "LogSigmoid", *_SOFTMAXES)}
_ELEMENTWISE_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")


@view
def _operations(run: Evidence) -> list[list[Row]]:
    """Those of hand-written losses, each over the inspected steps."""
    return list(grouped(run.rows("operations", role="loss"), "engine_id", "operation", "source", "location").values())


def _measured(run: Evidence, *functions: str) -> list[list[Row]]:
    """The calls of these losses, without those whose input is unreadable or already NaN."""
    chosen = (calls for calls in loss_calls(run) if calls[0].function in functions)
    return [[call for call in calls if is_below(call.input_min, math.inf)] for calls in chosen]


def _are_probabilities(call: Row) -> bool:
    return is_below(call.class_sum_error, _TOLERANCE) and call.input_min >= 0


def _is_over_batch(call: Row) -> bool:
    """Near-uniform scores of a square shape sum to about 1 either way, so a far closer fit decides."""
    pairs = (call.batch_sum_error, call.class_sum_error), (call.batch_log_error, call.class_log_error)
    return any(is_below(batch, _TOLERANCE) and is_above(classes, max(10 * batch, 1e-3)) for batch, classes in pairs)


def _wrong_input(call: Row, message: str) -> Finding:
    message += f" Its input, of shape {call.input_shape}, runs from {call.input_min:.3g} to {call.input_max:.3g}."
    location = call.source_location if call.source in (*_SOFTMAXES, "Sigmoid") else call.location
    return Finding.error(call.function, message, at=call, location=location, evidence={"source": call.source})


@rule("wrong-loss-input", tables="losses")
def probabilities_for_logits(run: Evidence) -> Iterator[Finding]:
    """`cross_entropy` or `binary_cross_entropy_with_logits` is given the result of a softmax or sigmoid, or the loss
    applies one of these twice by hand. It then cannot fall far, and gradients vanish. A softmax that further layers
    follow, as in attention, is fine, and so are probabilities as targets."""

    def is_squashed(call: Row) -> bool:
        is_probable = call.source in _SQUASHING or _are_probabilities(call)
        return call.before_source == "Softmax" or (
            call.function != "nll_loss" and is_probable and not _is_over_batch(call)
        )

    for call in first_where(
        _measured(run, "cross_entropy", "binary_cross_entropy_with_logits", "nll_loss"), is_squashed
    ):
        maker = "a sigmoid" if call.source == "Sigmoid" else "a softmax"
        taker = f"The log_softmax before {call.function}" if call.before_source else call.function
        yield _wrong_input(call, f"{taker} wants logits, but gets probabilities from {maker}.")
    for row in first_where(_operations(run), lambda row: row.operation in _SQUASHING.get(row.source, ())):
        message = f"The loss applies {row.operation} to probabilities, which come straight from {row.source}."
        yield Finding.warning(row.operation, message, at=row, location=row.source_location)


@rule("wrong-loss-input", tables="losses", hint="Apply log_softmax first, or use cross_entropy on the logits.")
def not_log_probabilities(run: Evidence) -> Iterator[Finding]:
    """`nll_loss`, `kl_div` or `ctc_loss` wants log-probabilities and is given positive values: probabilities or raw
    logits. An `nll_loss` with `reduction="none"` is left alone, as it also serves to pick one value from each row."""

    def is_positive(call: Row) -> bool:
        is_picking = call.function == "nll_loss" and call.reduction == "none"
        is_weighted = call.source in ("Mul", "Sub")  # as by advantages, which have either sign
        return not is_picking and (_are_probabilities(call) or (call.input_max > _TOLERANCE and not is_weighted))

    for call in first_where(_measured(run, "nll_loss", "kl_div", "ctc_loss"), is_positive, always=False):
        yield _wrong_input(call, f"{call.function} wants log-probabilities, but gets values above 0.")


@rule("wrong-loss-input", tables="losses", hint="Take it over the classes. A single output needs a sigmoid instead.")
def softmax_over_wrong_axis(run: Evidence) -> Iterator[Finding]:
    """The input of a loss is normalised over the batch, or over some other axis than the classes', so a sample's scores
    depend on the other samples. Or it comes from a softmax over a single value, which is 1 whatever the model does."""

    def axis_of(call: Row) -> str | None:
        has_one_class = call.function == "cross_entropy" and call.input_shape[1:2] == [1] and not call.raised
        if has_one_class or (call.source in _SOFTMAXES and call.input_min == call.input_max in (0, 1)):
            return "a single value"
        if _is_over_batch(call):
            return "its first axis"
        # `kl_div` does not say which axis is the classes', and a subset of the classes does not sum to 1.
        is_whole = call.function != "kl_div" and math.prod(call.source_shape or [0]) == math.prod(call.input_shape)
        is_off = call.source == "LogSoftmax" and is_above(call.class_log_error, 5 * _TOLERANCE)
        return "another axis" if is_whole and is_off else None

    measured = _measured(run, "cross_entropy", "nll_loss", "kl_div", "ctc_loss", "binary_cross_entropy", "mse_loss")
    for call in first_where(([call for call in calls if call.input_shape[:1] != [1]] for calls in measured), axis_of):
        yield _wrong_input(call, f"The input of {call.function} is normalised over {axis_of(call)}, not over classes.")


def _broadcast(first: list[int], second: list[int]) -> list[int] | None:
    """The shape that two others broadcast to, if it is larger than both."""
    with suppress(ValueError):
        shape = list(np.broadcast_shapes(tuple(first), tuple(second)))
        if math.prod(shape) > max(math.prod(first), math.prod(second)):
            return shape
    return None


@rule("loss-broadcast", tables="losses")
def loss_function_broadcasts(run: Evidence) -> Iterator[Finding]:
    """One of torch's element-wise losses gets shapes such as `[32, 1]` and `[32]`, so it compares every prediction with
    every target and the model learns their mean. A table of all pairs that is asked for, by equal numbers of axes and
    `reduction="none"`, is fine."""

    def broadcasts(call: Row) -> bool:
        if call.function not in _ELEMENTWISE_LOSSES or call.target_shape is None:
            return False
        is_asked_for = call.reduction == "none" and len(call.input_shape) == len(call.target_shape)
        return not is_asked_for and _broadcast(call.input_shape, call.target_shape) is not None

    for call in first_where(loss_calls(run), broadcasts, always=False):
        message = (
            f"{call.function} gets predictions of shape {call.input_shape} and targets of shape {call.target_shape}. "
            f"They broadcast to {_broadcast(call.input_shape, call.target_shape)}: each is compared with every target."
        )
        yield Finding.error(call.function, message, at=call)


@rule("loss-broadcast", tables="operations")
def hand_written_loss_broadcasts(run: Evidence) -> Iterator[Finding]:
    """A hand-written loss broadcasts its predictions against constants into a square, and then merely averages it.
    Pairwise and contrastive losses are fine: they compare predictions with each other, or take a minimum or a softmax
    of the square."""
    pairwise = {
        row.engine_id for rows in _operations(run) for row in rows if row.other_has_graph and _makes_square(row)
    }

    def is_accident(row: Row) -> bool:
        return row.averaged and row.engine_id not in pairwise and _makes_square(row) and not _is_given(run, row)

    batches = [[row for row in rows if row.shape and row.shape[0] > 1] for rows in _operations(run)]
    for row, *_ in grouped(first_where(batches, is_accident), "location").values():
        message = (
            f"In the loss, {row.operation} broadcasts predictions of shape {row.input_shape} to {row.shape}, and the "
            "result is averaged: every prediction is compared with every target."
        )
        yield Finding.warning(row.operation, message, at=row)


def _makes_square(row: Row) -> bool:
    if row.operation not in ("Sub", "Add", "Mul", "Div") or not row.input_shape or len(row.shape or ()) < 2:
        return False
    side = row.shape[0]
    is_square = side > 1 and row.shape[1] == side and math.prod(row.shape) == side * math.prod(row.input_shape)
    return is_square and (row.other_shape is None or _broadcast(row.input_shape, row.other_shape) is not None)


def _is_given(run: Evidence, row: Row) -> bool:
    """A subtraction does not save its constant. It may be a leaf of the batch that has the square's shape already."""
    place = {"engine_id": row.engine_id, "engine_run": row.engine_run, "iteration": row.iteration}
    shapes = [leaf.shape for leaf in run.rows("tensors", ["shape"], source="batch", **place)]
    has_narrow_leaf = any(shape and math.prod(shape) == math.prod(row.input_shape) for shape in shapes)
    return row.other_shape is None and row.shape in shapes and not has_narrow_leaf
