"""Targets that no model could learn from, or that give the answer away."""

import math
from collections.abc import Iterator

import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule
from event_recorder.checks.samples import (
    BINARY,
    OVER_CLASSES,
    first_where,
    is_above,
    is_below,
    leaf_name,
    loss_calls,
    losses,
)

_SIGNED = ("soft_margin_loss", "hinge_embedding_loss", "cosine_embedding_loss")
_CELLS = ("RNNCell", "LSTMCell", "GRUCell", "Linear")


def _training_losses(run: Evidence) -> list[list[Row]]:
    return [calls for calls in loss_calls(run) if calls[0].engine_id in run.trainers]


def _target_name(call: Row) -> str:
    return call.function if call.target_path is None else leaf_name(call.target_path)


def _allowed(call: Row) -> tuple[float, float]:
    """The range of targets that the loss is defined for."""
    if call.function in OVER_CLASSES and "int" in (call.target_dtype or "") and call.input_shape:
        return 0, call.input_shape[:2][-1] - 1
    if call.function == "kl_div" and call.log_target:
        return -math.inf, 0
    if call.function == "kl_div":
        return 0, math.inf
    if call.function in (*BINARY, "cross_entropy"):
        return 0, 1
    return -math.inf, math.inf


@rule("bad-targets", tables="losses")
def targets_out_of_range(run: Evidence, *, slack: float = 0.01) -> Iterator[Finding]:
    """Targets are no index of the model's classes, or lie over `slack` outside the range of the probabilities or
    log-probabilities that a loss takes, which then falls without bound. It is a note if a binary loss is not reduced or
    has weights, since such targets may be masked later."""

    def is_outside(call: Row) -> bool:
        low, high = _allowed(call)
        return is_below(call.target_min, low - slack) or is_above(call.target_max, high + slack)

    for call in first_where(loss_calls(run), is_outside, always=False):
        low, high = _allowed(call)
        may_be_masked = call.function in BINARY and (call.reduction == "none" or call.weighted) and not call.raised
        message = (
            f"{call.function} takes targets from {low} to {high}, but gets values from {call.target_min:.4g} to "
            f"{call.target_max:.4g}."
        )
        numbers = {"min": call.target_min, "max": call.target_max, "highest_allowed": high}
        yield Finding.of("note" if may_be_masked else "error", _target_name(call), message, at=call, evidence=numbers)


@rule("bad-targets", tables="losses", hint="Use 2 * target - 1.")
def targets_are_not_signs(run: Evidence) -> Iterator[Finding]:
    """A loss that wants -1 and 1, such as `cosine_embedding_loss`, is given 0 and 1. It learns nothing from a 0."""
    for call in first_where(loss_calls(run), lambda call: call.function in _SIGNED and call.target_min == 0):
        message = f"{call.function} takes the targets -1 and 1, but the smallest that it gets is 0."
        yield Finding.error(_target_name(call), message, at=call)


@rule("bad-targets", tables="losses", hint="See that ignore_index marks padding alone, and that some targets are left.")
def all_targets_ignored(run: Evidence) -> Iterator[Finding]:
    """Every target of every inspected step equals `ignore_index`. Targets that are mostly padding are fine, and so is a
    second loss that few samples have a label for."""
    for call in first_where((losses(run, engine_id) for engine_id in run.trainers), lambda call: call.ignored == 1):
        message = f"Every target that {call.function} was seen to get equals its ignore_index."
        yield Finding.error(_target_name(call), message, at=call)


def _mixers(run: Evidence, call: Row) -> tuple[list[Row], list[Row]]:
    """The attention and recurrence behind a loss: that which lets most positions see the next one, and the causal."""
    targets = math.prod(call.target_shape)
    seeing = []
    causal = []
    for row in run.rows("operations", None, pc.field("sees_next").is_valid(), engine_id=call.engine_id):
        length = row.shape[0]
        if row.sees_next <= 1 / 2:
            causal.append(row)
        elif targets % length == 0 or targets % (length - 1) == 0:  # else it runs over other things, such as patches
            seeing.append(row)
    recurrent = grouped(run.rows("sequence_layers", engine_id=call.engine_id, recurrent=True), "bidirectional")
    return seeing + recurrent.get(True, []), causal + recurrent.get(False, [])


def _loops_over_time(run: Evidence, engine_id: int) -> bool:
    """A decoder of cells, or a hand-written one, is causal too."""
    return run.first("layers", [], engine_id=engine_id, call=4, type=_CELLS) is not None


@rule(
    "target-leak",
    tables="operations",
    hint="Pass a causal mask, such as nn.Transformer.generate_square_subsequent_mask(length), or set "
    "bidirectional=False.",
)
def next_position_is_visible(run: Evidence, *, shifted: float = 0.9) -> Iterator[Finding]:
    """Over a share of `shifted` of the targets are the inputs shifted by one, and no attention or recurrent layer is
    causal. The model reads the answer off the next position, and fails when it has to generate. An encoder beside a
    causal decoder is fine, and so is a masked language model."""

    def is_shifted(call: Row) -> bool:
        # A sequence that mostly stands still equals its own next position too.
        margin = 0 if call.next_of_input == 1 else 1 - shifted
        return is_above(call.next_of_input, shifted) and call.same_as_input < call.next_of_input - margin

    for call in first_where(_training_losses(run), is_shifted):
        seeing, causal = _mixers(run, call)
        if seeing and not causal and not _loops_over_time(run, call.engine_id):
            layer = seeing[0]
            name = layer.layer or layer.model or "attention"
            how = "is bidirectional" if hasattr(layer, "bidirectional") else "has no causal mask"
            message = (
                f"The targets of {call.function} are the model's input shifted by one, and {name} {how}: each "
                "position sees its own target."
            )
            yield Finding.error(name, message, at=call, location=layer.location)


@rule("target-leak", tables="operations", hint="Shift by one: feed tokens[:, :-1] and compare with tokens[:, 1:].")
def targets_are_not_shifted(run: Evidence, *, same: float = 0.99, same_as_next: float = 0.75) -> Iterator[Finding]:
    """A causal model is trained to give back the very token that it is fed: over a share of `same` of the targets equal
    it, and less than a share of `same_as_next` the next one. Autoencoders and masked language models, which read the
    whole sequence before they answer, are fine."""

    def is_unshifted(call: Row) -> bool:
        return (
            call.function in OVER_CLASSES and is_above(call.same_as_input, same) and call.next_of_input < same_as_next
        )

    for call in first_where(_training_losses(run), is_unshifted):
        seeing, causal = _mixers(run, call)
        recurrent = {(row.model, row.layer) for row in causal if hasattr(row, "bidirectional")}
        # Attention beside a causal one is an encoder's. A second recurrent layer may be an autoencoder's decoder.
        has_causal_attention = any(hasattr(row, "sees_next") for row in causal)
        has_one_recurrence = len(recurrent) == 1 and not seeing and not _loops_over_time(run, call.engine_id)
        if has_causal_attention or has_one_recurrence:
            message = f"The targets of {call.function} equal the model's input tokens, so it only has to copy them."
            yield Finding.warning(_target_name(call), message, at=call)


@rule("target-leak", tables="losses", hint="Drop the label's column from the features.")
def label_is_a_feature(run: Evidence, *, min_samples: int = 64, correlation: float = 0.9999) -> Iterator[Finding]:
    """One column of the model's input repeats the targets, with a correlation of `correlation` over `min_samples` or
    more. For class labels it may have been standardised."""
    for calls in _training_losses(run):
        varied = [call for call in calls if call.column_match is not None and call.target_min != call.target_max]
        samples = sum(math.prod(call.target_shape) for call in varied)
        if samples >= min_samples and all(call.column_match > correlation for call in varied):
            message = f"A column of the model's input repeats the targets in all {samples} samples seen."
            yield Finding.warning(_target_name(varied[0]), message, at=varied[0])
