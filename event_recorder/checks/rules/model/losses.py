"""Losses that are given the wrong kind of prediction, or predictions and targets that do not line up."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.views.tables import Row, grouped

#: What follows when a model is trained towards the wrong thing.
MISTRAINED = ["not-learning", "weights-not-moving", "learning-rate-too-high", "early-stopping-misfire", "dead-relu"]
_UNBOUNDED = [*MISTRAINED, "non-finite", "exploding-gradients"]
#: bfloat16 sums probabilities to within this of 1.
_TOLERANCE = 0.02
_SOFTMAXES = ("Softmax", "LogSoftmax")
_ELEMENTWISE_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")


@view
def loss_calls(run: Evidence) -> list[list[Row]]:
    """The calls of each loss, which is a function on a line in an engine. Those of trainers come first."""
    losses = grouped(run.rows("losses"), "engine_id", "function", "location").values()
    return sorted(losses, key=lambda calls: calls[0].engine_id not in run.trainers)


@view
def _operations(run: Evidence) -> list[list[Row]]:
    return list(grouped(run.rows("loss_operations"), "engine_id", "operation", "source", "location").values())


def first_where(groups: Iterable[list[Row]], holds: Callable[[Row], object], *, always: bool = True) -> Iterator[Row]:
    """The first row of each group that it holds for: in all the group's rows, or else in any.

    A loss that a trainer and an evaluator share is one mistake, so only the first engine's are given.
    """
    first_engine = None
    for rows in groups:
        matching = [row for row in rows if holds(row)]
        if matching and (len(matching) == len(rows) or not always) and first_engine in (None, rows[0].engine_id):
            first_engine = rows[0].engine_id
            yield matching[0]


def is_below(value: float | None, limit: float) -> bool:
    return value is not None and value < limit


def is_above(value: float | None, limit: float) -> bool:
    return value is not None and value > limit


def are_probabilities(call: Row) -> bool:
    return is_below(call.class_sum_error, _TOLERANCE) and not is_below(call.input_min, 0)


def _is_over_batch(call: Row) -> bool:
    """Near-uniform scores of a square shape sum to about 1 either way, so the closer fit decides."""
    pairs = (call.batch_sum_error, call.class_sum_error), (call.batch_log_error, call.class_log_error)
    return any(is_below(batch, _TOLERANCE) and is_above(classes, max(10 * batch, 1e-3)) for batch, classes in pairs)


def _wrong_input(call: Row, message: str) -> Finding:
    return Finding.error(
        call.function,
        f"{message} Its input, of shape {call.input_shape}, runs from {call.input_min:.3g} to {call.input_max:.3g}.",
        at=call,
        location=call.source_location if call.source in (*_SOFTMAXES, "Sigmoid") else call.location,
        evidence={"source": call.source, "min": call.input_min, "max": call.input_max},
    )


def _measured(run: Evidence, *functions: str) -> list[list[Row]]:
    """Without the calls whose input is unreadable or already NaN."""
    chosen = (calls for calls in loss_calls(run) if calls[0].function in functions)
    return [[call for call in calls if is_below(call.input_min, math.inf)] for calls in chosen]


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=[*MISTRAINED, "validation-mismatch"],
    hint="Give the loss the raw logits. Apply softmax or sigmoid only where you need probabilities.",
)
def probabilities_for_logits(run: Evidence) -> Iterator[Finding]:
    """`cross_entropy`, `binary_cross_entropy_with_logits` or the `log_softmax` before a loss is given the result of a
    softmax or sigmoid. They apply their own, so the loss cannot fall far and gradients vanish. A softmax that further
    layers follow, as in attention, is fine, and so are probabilities as targets."""

    def is_squashed(call: Row) -> bool:
        if call.before_source == "Softmax":
            return True
        is_probable = call.source in ("Softmax", "Sigmoid") or are_probabilities(call)
        return call.function != "nll_loss" and is_probable and not _is_over_batch(call)

    losses = _measured(run, "cross_entropy", "binary_cross_entropy_with_logits", "nll_loss")
    for call in first_where(losses, is_squashed):
        maker = "a sigmoid" if call.source == "Sigmoid" else "a softmax"
        taker = call.function if call.before_source is None else f"The log_softmax before {call.function}"
        yield _wrong_input(call, f"{taker} wants logits, but gets probabilities from {maker}.")


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=[*_UNBOUNDED, "validation-mismatch"],
    hint="Apply log_softmax over the classes first, or use cross_entropy on the logits.",
)
def not_log_probabilities(run: Evidence) -> Iterator[Finding]:
    """`nll_loss`, `kl_div` or `ctc_loss` wants log-probabilities and is given positive values: probabilities or raw
    logits. An `nll_loss` with `reduction="none"` is left alone, as it also serves to pick one value from each row."""

    def is_positive(call: Row) -> bool:
        is_picking = call.function == "nll_loss" and call.reduction == "none"
        is_weighted = call.source in ("Mul", "Sub")  # as by advantages, which have either sign
        return not is_picking and (are_probabilities(call) or (call.input_max > _TOLERANCE and not is_weighted))

    for call in first_where(_measured(run, "nll_loss", "kl_div", "ctc_loss"), is_positive, always=False):
        given = "probabilities" if call.source == "Softmax" or are_probabilities(call) else "values above 0"
        yield _wrong_input(call, f"{call.function} wants log-probabilities, but gets {given}.")


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=_UNBOUNDED,
    hint="Give kl_div probabilities as its target, or log-probabilities with log_target=True.",
)
def divergence_target_is_mistaken(run: Evidence) -> Iterator[Finding]:
    """`kl_div` is given a negative target where it wants probabilities, or a positive one under `log_target=True`."""

    def is_mistaken(call: Row) -> bool:
        return is_above(call.target_max, _TOLERANCE) if call.log_target else is_below(call.target_min, -_TOLERANCE)

    for call in first_where(_measured(run, "kl_div"), is_mistaken):
        wanted = "log-probabilities" if call.log_target else "probabilities"
        message = (
            f"kl_div takes its target for {wanted}, but it runs from {call.target_min:.3g} to {call.target_max:.3g}."
        )
        yield Finding.error("kl_div", message, at=call, location=call.location)


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=["run-failed", "swallowed-exception"],
    hint="Use binary_cross_entropy_with_logits (BCEWithLogitsLoss), which takes logits.",
)
def logits_for_probabilities(run: Evidence) -> Iterator[Finding]:
    """`binary_cross_entropy` is given values outside 0 to 1."""

    def is_outside(call: Row) -> bool:
        return is_below(call.input_min, 0) or is_above(call.input_max, 1)

    for call in first_where(_measured(run, "binary_cross_entropy"), is_outside, always=False):
        yield _wrong_input(call, "binary_cross_entropy wants probabilities, but gets values outside 0 to 1.")


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=MISTRAINED,
    hint="Take the softmax over the axis of the classes: dim=1, or dim=-1 if they come last.",
)
def softmax_over_wrong_axis(run: Evidence) -> Iterator[Finding]:
    """The input of a loss over classes is normalised over the batch, or comes from a softmax over some other axis than
    the classes'. A sample's scores then depend on the other samples."""

    def is_astray(call: Row) -> bool:
        # `kl_div` does not say which axis is the classes', and a subset of the classes does not sum to 1.
        is_whole = call.function != "kl_div" and math.prod(call.source_shape or [0]) == math.prod(call.input_shape)
        is_off = call.source == "LogSoftmax" and is_above(call.class_log_error, 5 * _TOLERANCE)
        return _is_over_batch(call) or (is_whole and is_off)

    losses = _measured(run, "cross_entropy", "nll_loss", "kl_div", "ctc_loss")
    comparable = [[call for call in calls if call.batch_sum_error is not None] for calls in losses]
    for call in first_where(comparable, is_astray):
        axis = "its first axis" if _is_over_batch(call) else "another axis"
        yield _wrong_input(call, f"The input of {call.function} is normalised over {axis}, and not over the classes.")


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=MISTRAINED,
    hint="With one output for each sample, use a sigmoid and a binary loss. A softmax needs an output for each class.",
)
def softmax_over_one_class(run: Evidence) -> Iterator[Finding]:
    """A softmax, or the one inside `cross_entropy`, is taken over a single value. It is 1 whatever the model does."""

    def is_trivial(call: Row) -> bool:
        if call.function == "cross_entropy":
            return bool(call.input_shape[1:2] == [1] and not call.raised)
        return call.source in _SOFTMAXES and call.input_min == call.input_max and call.input_min in (0, 1)

    losses = _measured(run, "cross_entropy", "nll_loss", "binary_cross_entropy", "mse_loss")
    for call in first_where(losses, is_trivial):
        yield _wrong_input(call, f"{call.function} rests on a softmax over one value, which is always 1.")


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="loss_operations",
    explains=MISTRAINED,
    hint="Apply it once: remove the activation from the model, or from the loss.",
)
def squashed_twice_by_hand(run: Evidence) -> Iterator[Finding]:
    """A hand-written loss takes the softmax or sigmoid of what is already one."""
    twice = {"Softmax": _SOFTMAXES, "Sigmoid": ("Sigmoid", "LogSigmoid", *_SOFTMAXES)}
    # Where one of torch's losses takes part, it is the better witness.
    judged = {(calls[0].engine_id, calls[0].location) for calls in loss_calls(run)}

    def is_twice(row: Row) -> bool:
        return row.operation in twice.get(row.source, ()) and (row.engine_id, row.location) not in judged

    for row in first_where(_operations(run), is_twice):
        yield Finding.warning(
            row.operation,
            f"The loss applies {row.operation} to probabilities, which come straight from {row.source}.",
            at=row,
            location=row.source_location or row.location,
        )


@rule(
    "wrong-loss-input",
    needs=Channel.OUTPUT,
    tables="loss_operations",
    explains=MISTRAINED,
    hint="Take the softmax over the axis of the classes: dim=1, or dim=-1 if they come last.",
)
def softmax_over_batch_by_hand(run: Evidence) -> Iterator[Finding]:
    """A hand-written loss takes its only softmax over the samples of a batch-by-classes matrix. A square matrix, as in
    a contrastive loss, and one score for each sample, as in a ranking loss, are fine."""
    softmaxes = [rows for rows in _operations(run) if rows[0].operation in _SOFTMAXES]
    also_by_class = {row.engine_id for rows in softmaxes for row in rows if row.axis}

    def is_over_batch(row: Row) -> bool:
        is_matrix = row.shape is not None and len(row.shape) == 2 and row.shape[0] == row.batch_size
        return is_matrix and row.axis == 0 and row.shape[1] > 1 and row.engine_id not in also_by_class

    oblong = [[row for row in rows if row.shape and row.shape[0] != row.shape[-1]] for rows in softmaxes]
    for row in first_where(oblong, is_over_batch):
        message = f"The loss takes {row.operation} of {row.shape} over axis 0, the batch, and not over the classes."
        yield Finding.warning(row.operation, message, at=row, location=row.location)


def _broadcast(first: list[int], second: list[int]) -> list[int] | None:
    """The shape that two others broadcast to, if it is larger than both."""
    try:
        shape = list(np.broadcast_shapes(tuple(first), tuple(second)))
    except ValueError:
        return None
    return shape if math.prod(shape) > max(math.prod(first), math.prod(second)) else None


_BROADCAST_HINT = "Give predictions and targets one shape, as with prediction.squeeze(1) or target.view_as(prediction)."


@rule("loss-broadcast", needs=Channel.OUTPUT, tables="losses", explains=MISTRAINED, hint=_BROADCAST_HINT)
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
        shape = _broadcast(call.input_shape, call.target_shape)
        yield Finding.error(
            call.function,
            f"{call.function} gets predictions of shape {call.input_shape} and targets of shape {call.target_shape}. "
            f"They broadcast to {shape}: every prediction is compared with every target.",
            at=call,
            location=call.location,
            evidence={"input_shape": call.input_shape, "target_shape": call.target_shape},
        )


@rule("loss-broadcast", needs=Channel.OUTPUT, tables="loss_operations", explains=MISTRAINED, hint=_BROADCAST_HINT)
def hand_written_loss_broadcasts(run: Evidence) -> Iterator[Finding]:
    """A hand-written loss broadcasts its predictions against constants into a square, and then merely averages it.
    Pairwise and contrastive losses are fine: they compare predictions with each other, or take a minimum or a softmax
    of the square."""
    operations = _operations(run)
    pairwise = {row.engine_id for rows in operations for row in rows if row.other_has_graph and _makes_square(row)}

    def is_accident(row: Row) -> bool:
        return row.averaged and row.engine_id not in pairwise and _makes_square(row) and not _is_given(run, row)

    batches = [[row for row in rows if row.shape and row.shape[0] > 1] for rows in operations]
    found = grouped(first_where(batches, is_accident), "location")
    for row, *_ in found.values():
        yield Finding.warning(
            row.operation,
            f"In the loss, {row.operation} broadcasts predictions of shape {row.input_shape} to {row.shape}, and the "
            "result is averaged: every prediction is compared with every target.",
            at=row,
            location=row.location,
            evidence={"input_shape": row.input_shape, "shape": row.shape},
        )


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
