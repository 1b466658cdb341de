"""Targets that no model could learn from, that give the answer away, or that differ between training and validation."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.model.losses import MISTRAINED, first_where, is_above, is_below, loss_calls
from event_recorder.checks.samples import leaf_name
from event_recorder.schema import Channel
from event_recorder.views.tables import Row, grouped

_OVER_CLASSES = ("cross_entropy", "nll_loss")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_SIGNED = ("soft_margin_loss", "hinge_embedding_loss", "cosine_embedding_loss")
_CELLS = ("RNNCell", "LSTMCell", "GRUCell", "Linear")
#: Interpolated masks and smoothed labels overshoot by this much.
_SLACK = 0.01
_BAD_TARGETS = [*MISTRAINED, "non-finite", "exploding-gradients", "run-failed", "swallowed-exception"]


def _training_losses(run: Evidence) -> list[list[Row]]:
    return [calls for calls in loss_calls(run) if calls[0].engine_id in run.trainers]


def _target_name(call: Row) -> str:
    return call.function if call.target_path is None else leaf_name(call.target_path)


def _allowed(call: Row) -> tuple[float, float] | None:
    """The range of targets that the loss is defined for."""
    if call.function in _OVER_CLASSES and "int" in (call.target_dtype or ""):
        return (0, call.input_shape[min(1, len(call.input_shape) - 1)] - 1) if call.input_shape else None
    return (0, 1) if call.function in (*_BINARY, "cross_entropy") else None


@rule(
    "bad-targets",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=_BAD_TARGETS,
    hint="Bring the targets into that range, or choose the loss that fits them: cross_entropy takes class indices.",
)
def targets_out_of_range(run: Evidence) -> Iterator[Finding]:
    """Targets lie outside 0 to 1 for a loss on probabilities, which then falls without bound, or are no index of the
    model's classes. It is a note if the loss is not reduced or has weights, since such targets may be masked later."""

    def is_outside(call: Row) -> bool:
        allowed = _allowed(call)
        if allowed is None:
            return False
        return is_below(call.target_min, allowed[0] - _SLACK) or is_above(call.target_max, allowed[1] + _SLACK)

    for call in first_where(loss_calls(run), is_outside, always=False):
        low, high = _allowed(call) or (0, 1)
        may_be_masked = call.function in _BINARY and (call.reduction == "none" or call.weighted) and not call.raised
        yield Finding.of(
            "note" if may_be_masked else "error",
            _target_name(call),
            f"{call.function} takes targets from {low} to {high}, but gets values from {call.target_min:.4g} to "
            f"{call.target_max:.4g}.",
            at=call,
            location=call.location,
            evidence={"min": call.target_min, "max": call.target_max, "highest_allowed": high},
        )


@rule(
    "bad-targets",
    needs=Channel.OUTPUT | Channel.DATA,
    tables="loss_operations",
    explains=_BAD_TARGETS,
    hint="Bring the masks to 0 and 1: divide by 255, compare with a threshold, or make them one-hot.",
)
def overlap_loss_gets_large_masks(run: Evidence) -> Iterator[Finding]:
    """A hand-written loss of the form 1 - overlap / size, such as Dice or Jaccard, falls below zero, and the batch has
    a mask of the predictions' shape with values above 1."""
    for training in run.trainings:
        operations = run.rows("loss_operations", None, training.where)
        products = (row for row in operations if row.operation == "Mul" and row.source in ("Sigmoid", "Softmax"))
        product = next((row for row in products if row.other_shape and not row.other_has_graph), None)
        if product is None or not {"Rsub", "Div"} <= {row.operation for row in operations}:
            continue
        lowest = run.loss(training).values.min(initial=0)
        leaves = run.rows("tensors", None, training.where, source="batch", iteration=product.iteration)
        masks = [leaf for leaf in leaves if math.prod(leaf.shape) == math.prod(product.other_shape) and leaf.min == 0]
        if lowest < -_SLACK and masks and is_above(masks[-1].max, 1 + _SLACK):
            name = leaf_name(masks[-1].path)
            yield Finding.error(
                name,
                f"The loss multiplies probabilities by {name}, whose values reach {masks[-1].max:.4g}, and fell to "
                f"{lowest:.3g}. With masks of 0 and 1 it could not fall below zero.",
                at=product,
                location=product.location,
                evidence={"max": masks[-1].max, "lowest_loss": lowest},
            )


@rule("bad-targets", needs=Channel.OUTPUT, tables="losses", explains=MISTRAINED, hint="Use 2 * target - 1.")
def targets_are_not_signs(run: Evidence) -> Iterator[Finding]:
    """A loss that wants -1 and 1, such as `cosine_embedding_loss`, is given 0 and 1. It learns nothing from a 0."""
    for call in first_where(loss_calls(run), lambda call: call.function in _SIGNED and call.target_min == 0):
        message = f"{call.function} takes the targets -1 and 1, but the smallest that it gets is 0."
        yield Finding.error(_target_name(call), message, at=call, location=call.location)


@rule(
    "bad-targets",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=_BAD_TARGETS,
    hint="See that ignore_index marks padding alone, and that truncation or masking leaves some targets.",
)
def all_targets_ignored(run: Evidence) -> Iterator[Finding]:
    """Every target of every inspected step equals `ignore_index`. Targets that are mostly padding are fine, and so is a
    second loss that few samples have a label for."""
    by_engine = grouped((call for calls in _training_losses(run) for call in calls), "engine_id")
    for call in first_where(by_engine.values(), lambda call: call.ignored == 1):
        message = f"Every target that {call.function} was seen to get equals its ignore_index."
        yield Finding.error(_target_name(call), message, at=call, location=call.location)


_CONSTANT_HINT = "Look at how the labels are read and converted: a cast to integers or a threshold may flatten them."
_CONSTANT_EFFECTS = [*MISTRAINED, "unshuffled-data", "validation-mismatch", "metric-miswired"]


def _constant_losses(run: Evidence) -> Iterator[Row]:
    """The first call of each training loss that was seen several times, always with one and the same target."""
    for calls in _training_losses(run):
        values = {value for call in calls for value in (call.target_min, call.target_max)}
        if len(calls) > 1 and len(values) == 1 and None not in values and not any(call.ignored for call in calls):
            yield calls[0]


@rule(
    "bad-targets", needs=Channel.OUTPUT | Channel.DATA, tables="losses", explains=_CONSTANT_EFFECTS, hint=_CONSTANT_HINT
)
def labels_are_constant(run: Evidence, *, min_targets: int = 100) -> Iterator[Finding]:
    """The leaf of the batch that holds the targets has one value throughout the run, over `min_targets` or more. One
    rare positive in any batch is enough to pass."""
    for call in _constant_losses(run):
        if call.target_path is None:
            continue
        leaf = (pc.field("source") == "batch") & (pc.field("path") == call.target_path)
        leaf &= pc.field("engine_id") == call.engine_id
        for seen in run.totals("tensors", ["path"], leaf, low=("min", "min"), high=("max", "max"), n=("seq", "count")):
            if seen.low == seen.high and seen.n * math.prod(call.target_shape) >= min_targets:
                name = _target_name(call)
                message = f"The targets of {call.function}, {name}, are all {seen.low:.4g} in all {seen.n:,} batches."
                yield Finding.warning(name, message, at=call, location=call.location, evidence={"value": seen.low})


@rule("bad-targets", needs=Channel.OUTPUT, tables="losses", explains=_CONSTANT_EFFECTS, hint=_CONSTANT_HINT)
def step_makes_targets_constant(run: Evidence, *, collapse: float = 0.25, min_steps: int = 16) -> Iterator[Finding]:
    """The only loss compares a layer's output with targets that the step computes, and they had one value whenever they
    were seen. In the last half of at least `min_steps`, the loss never rose above `collapse` of its first value, as
    a rare positive would have made it. A GAN has several losses, and a contrastive loss compares similarities."""
    for call in _constant_losses(run):
        others = [calls for calls in _training_losses(run) if calls[0].engine_id == call.engine_id]
        is_alone = len(others) == 1 and len({one.iteration for one in others[0]}) == len(others[0])
        is_by_hand = run.first("loss_operations", [], engine_id=call.engine_id, operation=["Add", "Sub"]) is not None
        is_classifier = call.function in (*_OVER_CLASSES, *_BINARY)
        from_layer = call.source in ("Addmm", "Convolution", "Sigmoid", "LogSoftmax")
        training = run.run_of(call)
        if call.target_path is not None or training is None or is_by_hand:
            continue
        loss = run.loss(training).values
        has_collapsed = len(loss) >= min_steps and loss[len(loss) // 2 :].max() < collapse * loss[0]
        if is_alone and is_classifier and from_layer and has_collapsed:
            message = (
                f"The targets of {call.function} were all {call.target_min:.4g} in each of the {len(others[0])} "
                f"inspected steps, and the loss fell from {loss[0]:.3g} to {loss[-1]:.3g} with no batch against it."
            )
            yield Finding.warning(call.function, message, at=call, location=call.location)


def _mixers(run: Evidence, call: Row) -> tuple[list[Row], list[Row]]:
    """The attention and recurrence behind a loss: that which lets a position see the next one, and the causal."""
    engine_id, targets = call.engine_id, math.prod(call.target_shape)
    attention = [row for row in run.rows("attention", engine_id=engine_id) if row.sees_next is not None]
    recurrent = run.rows("sequence_layers", engine_id=engine_id, recurrent=True)
    open_attention = [row for row in attention if row.sees_next > 0.5]
    # Attention of another length runs over something else, such as an image's patches.
    seeing = [row for row in open_attention if targets % row.length == 0 or targets % (row.length - 1) == 0]
    causal = [row for row in attention if row.sees_next <= 0.5] + [row for row in recurrent if not row.bidirectional]
    return seeing + [row for row in recurrent if row.bidirectional], causal


def _loops_over_time(run: Evidence, engine_id: int) -> bool:
    """A decoder of cells, or a hand-written one, is causal too."""
    return run.first("layers", [], engine_id=engine_id, call=4, type=_CELLS) is not None


def _is_shifted(call: Row) -> bool:
    """End marks need not match. A sequence that mostly stands still equals its own next position too."""
    if not is_above(call.next_of_input, 0.9):
        return False
    return bool(call.same_as_input < call.next_of_input - (0 if call.next_of_input == 1 else 0.1))


def _is_unshifted(call: Row) -> bool:
    """If the next positions match too, a decoder is fed the shifted tokens and an encoder these."""
    return is_above(call.same_as_input, 0.99) and call.next_of_input < 0.75


@rule(
    "target-leak",
    needs=Channel.OUTPUT,
    tables=["losses", "attention"],
    hint="Pass a causal mask, such as nn.Transformer.generate_square_subsequent_mask(length), in training too.",
)
def next_position_is_visible(run: Evidence) -> Iterator[Finding]:
    """The targets are the inputs shifted by one, and no attention or recurrent layer is causal. The model reads the
    answer off the next position, and fails when it has to generate. An encoder beside a causal decoder is fine, and so
    is a masked language model."""
    for call in first_where(_training_losses(run), _is_shifted):
        seeing, causal = _mixers(run, call)
        if not seeing or causal or _loops_over_time(run, call.engine_id):
            continue
        layer = seeing[0]
        name = layer.layer or layer.model or "attention"
        is_recurrent = hasattr(layer, "bidirectional")
        yield Finding.error(
            name,
            f"The targets of {call.function} are the model's input shifted by one, and {name} "
            f"{'is bidirectional' if is_recurrent else 'has no causal mask'}: each position sees its own target.",
            at=call,
            location=layer.location,
            hint="Set bidirectional=False." if is_recurrent else None,
        )


@rule(
    "target-leak",
    needs=Channel.OUTPUT,
    tables=["losses", "attention"],
    hint="Shift by one: feed tokens[:, :-1] and compare with tokens[:, 1:].",
)
def targets_are_not_shifted(run: Evidence) -> Iterator[Finding]:
    """A causal model is trained to give back the very token that it is fed. Autoencoders and masked language models,
    which read the whole sequence before they answer, are fine."""
    for call in first_where(_training_losses(run), lambda call: call.function in _OVER_CLASSES and _is_unshifted(call)):
        seeing, causal = _mixers(run, call)
        recurrent = {(row.model, row.layer) for row in causal if hasattr(row, "bidirectional")}
        # Attention beside a causal one is an encoder's. A second recurrent layer may be an autoencoder's decoder.
        has_causal_attention = any(hasattr(row, "sees_next") for row in causal)
        has_one_recurrence = len(recurrent) == 1 and not seeing and not _loops_over_time(run, call.engine_id)
        if has_causal_attention or has_one_recurrence:
            message = (
                f"The targets of {call.function} equal the model's input tokens position by position, so a causal "
                "model only has to copy them."
            )
            yield Finding.warning(_target_name(call), message, at=call, location=call.location)


@rule("target-leak", needs=Channel.OUTPUT, tables="losses", hint="Drop the label's column from the features.")
def label_is_a_feature(run: Evidence, *, min_samples: int = 64) -> Iterator[Finding]:
    """One column of the model's input repeats the targets, over `min_samples` or more. For class labels it may have
    been standardised."""
    for calls in _training_losses(run):
        varied = [call for call in calls if call.column_match is not None and call.target_min != call.target_max]
        samples = sum(math.prod(call.target_shape) for call in varied)
        if samples >= min_samples and all(call.column_match > 0.9999 for call in varied):
            call = varied[0]
            message = (
                f"A column of the model's input repeats the targets of {call.function} in all {samples} samples seen."
            )
            yield Finding.warning(_target_name(call), message, at=call, location=call.location)


@view
def _validated_losses(run: Evidence) -> list[tuple[Row, Row]]:
    """An evaluator's last call of a loss, after the last call before it of the only such loss in training."""
    training = _training_losses(run)
    pairs = []
    for calls in loss_calls(run):
        validation = calls[-1]
        alike = [each for each in training if each[0].function == validation.function]
        if validation.engine_id in run.trainers or len(alike) != 1 or not _share_a_model(run, alike[0][0], validation):
            continue
        earlier = [call for call in alike[0] if call.seq < validation.seq]
        # A second call in one step is a second loss: an auxiliary head, or a GAN's other half.
        if earlier and len({(call.engine_run, call.iteration) for call in earlier}) == len(earlier):
            pairs.append((earlier[-1], validation))
    return pairs


def _share_a_model(run: Evidence, *calls: Row) -> bool:
    """Then the loss is the same one, and not that of a probe or a downstream task."""
    trained, validated = (
        {row.model_id for row in run.rows("modes", ["model_id"], engine_id=c.engine_id)} for c in calls
    )
    return bool(validated) and validated <= trained


def _mismatch(validation: Row, difference: str) -> Finding:
    message = f"{validation.engine}'s {validation.function} compares other things than training does: {difference}."
    return Finding.warning(validation.function, message, at=validation, location=validation.location)


_mismatch_rule = rule(
    "validation-mismatch",
    needs=Channel.OUTPUT,
    tables="losses",
    explains=["early-stopping-misfire", "wrong-checkpoint-kept"],
    hint="Prepare predictions and targets for the validation loss exactly as the training step does.",
)


@_mismatch_rule
def validation_loss_pairs_other_things(run: Evidence) -> Iterator[Finding]:
    """The validation loss takes its arguments the other way round, takes another leaf of the batch for its targets, or
    leaves out the shift by one that training has."""
    for training, validation in _validated_losses(run):
        is_symmetric = training.function in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
        paths = training.target_path, validation.target_path
        if validation.input_path is not None and validation.target_path is None and not is_symmetric:
            yield _mismatch(validation, f"it is given batch.{validation.input_path} in the place of the predictions")
        elif _is_shifted(training) and _is_unshifted(validation):
            yield _mismatch(validation, "its targets are the input itself, and training's are the next position")
        elif (
            None not in paths and paths[0] != paths[1] and _batch_paths(run, training) == _batch_paths(run, validation)
        ):
            names = _target_name(validation), _target_name(training)
            yield _mismatch(validation, "its targets are {}, and training's are {}".format(*names))


def _batch_paths(run: Evidence, call: Row) -> set[str]:
    where = (pc.field("engine_id") == call.engine_id) & (pc.field("source") == "batch")
    return {row.path for row in run.totals("tensors", ["path"], where, n=("seq", "count"))}


@_mismatch_rule
def validation_loss_has_other_scale(run: Evidence, *, ratio: float = 10) -> Iterator[Finding]:
    """The validation loss gets probabilities where training gives it logits, or only one of its predictions and targets
    is `ratio` times as large or small as in training. Scaling both back to their real units is fine."""
    for training, validation in _validated_losses(run):
        ranges = np.array([[_size(call, side) for side in ("input", "target")] for call in (training, validation)])
        if not (ranges > 0).all():
            continue
        input_growth, target_growth = ranges[1] / ranges[0]
        if training.function == "binary_cross_entropy_with_logits":
            is_squashed = validation.input_min >= 0 and validation.input_max <= 1 and validation.input_std > 0.05
            if is_squashed and training.input_min < -1:
                yield _mismatch(validation, "its predictions lie between 0 and 1, as after a sigmoid, and not logits")
        elif training.function not in (*_OVER_CLASSES, *_BINARY) and _fit(training) < ratio <= _fit(validation):
            change = max(input_growth / target_growth, target_growth / input_growth)
            if change >= ratio and math.prod(validation.target_shape) >= 8:
                yield _mismatch(
                    validation,
                    f"its predictions reach {ranges[1, 0]:.3g} and its targets {ranges[1, 1]:.3g}, against "
                    f"{ranges[0, 0]:.3g} and {ranges[0, 1]:.3g} in training",
                )


def _size(call: Row, side: str) -> float:
    """The largest magnitude among its `input` or `target`; NaN if unknown."""
    return float(np.abs(np.array([getattr(call, f"{side}_min"), getattr(call, f"{side}_max")], float)).max())


def _fit(call: Row) -> float:
    """How many times larger its predictions are than its targets, or the reverse."""
    sizes = _size(call, "input"), _size(call, "target")
    return max(sizes) / min(sizes)
