"""Training labels that come in order, contradict each other, or never vary."""

from collections.abc import Iterator

from event_recorder.checks import Evidence, Finding, Row, rule
from event_recorder.checks.courses import loss_fell
from event_recorder.checks.samples import (
    OVER_CLASSES,
    RICH_VARIETY,
    leaf_name,
    loss_calls,
    trained_labels,
    training_passes,
)
from event_recorder.text import plural


def _labels(run: Evidence) -> Iterator[tuple[Row, Row]]:
    return ((training, label) for training in training_passes(run) for label in trained_labels(run, training))


@rule("unshuffled-data", tables="sample_labels")
def classes_come_one_after_another(
    run: Evidence, *, min_batches: int = 8, min_minority: float = 0.15, rarity: float = 5
) -> Iterator[Finding]:
    """Over at least `min_batches` training batches, each class comes in one unbroken block, so the model learns the
    latest class and forgets the others. Shuffled, the label would change `rarity` times as often, and at a share of
    `min_minority` of the samples or more. Rare positives, and a time series whose states recur, are fine."""
    for training, label in _labels(run):
        expected = (1 - label.chance) * training.samples
        in_blocks = label.changes == label.classes - 1 and 1 - label.chance >= min_minority
        if training.batches >= min_batches and in_blocks and expected >= rarity * max(label.changes, 4):
            message = (
                f"{training.engine}'s samples come class by class: {leaf_name(label.path)} has {label.classes} classes "
                f"and changes {plural(label.changes, 'time')} in {training.samples:,} samples, where shuffling would "
                f"give about {expected:,.0f}. {label.uniform_batches} of {training.batches} batches hold one class."
            )
            numbers = {"classes": label.classes, "changes": label.changes, "samples": training.samples}
            yield Finding.warning(training.engine, message, at=training, evidence=numbers)


@rule("conflicting-labels", tables="sample_labels")
def equal_inputs_have_different_labels(
    run: Evidence, *, min_pairs: int = 16, min_repeated: float = 0.25, margin: float = 0.1, fall: float = 0.2
) -> Iterator[Finding]:
    """A share of `min_repeated` of the training inputs occur more than once, and their labels agree half as often as
    those of any two samples, where chance alone would give `min_pairs` agreeing pairs. For inputs that are too varied
    to be equal by accident, it is enough that they agree no more than `margin` of the way from chance to always.
    Noisy votes and tables with few distinct rows are fine. So are inputs too large to be hashed whole, if the loss fell
    by a share of `fall`."""
    for training, label in _labels(run):
        has_copies = training.distinct > 1 and training.repeated >= min_repeated * training.samples
        is_telling = label.classes > 1 and label.chance * (label.equal_pairs or 0) >= min_pairs
        if not (has_copies and is_telling) or (not training.exact and loss_fell(run, training.run, fall)):
            continue
        agreement = label.agreeing_pairs / label.equal_pairs
        is_random = training.variety >= RICH_VARIETY and agreement <= label.chance + margin * (1 - label.chance)
        if is_random or agreement <= label.chance / 2:
            message = (
                f"{training.engine}'s {training.samples:,} samples have only {training.distinct:,} different inputs. "
                f"Equal inputs have the same label in {agreement:.0%} of {label.equal_pairs:,} pairs, where chance "
                f"alone would give {label.chance:.0%}."
            )
            numbers = {"distinct": training.distinct, "agreement": agreement, "chance": label.chance}
            yield Finding.warning(leaf_name(label.path), message, at=training, evidence=numbers)


@rule("bad-targets", tables="sample_labels")
def labels_are_constant(run: Evidence, *, min_targets: int = 100) -> Iterator[Finding]:
    """A loss's targets have one value in all of at least `min_targets` samples. One rare positive is enough to pass.
    Where one scorer ranks candidates, as in multiple choice, the right one may always have the same place."""
    for calls in loss_calls(run):
        call = calls[0]
        own = [one for one in training_passes(run) if one.engine_id == call.engine_id]
        samples = sum(one.samples for one in own)
        is_constant = all(call.target_path in one.labels and one.labels[call.target_path].classes == 1 for one in own)
        values = {value for one in calls for value in (one.target_min, one.target_max)}
        if is_constant and samples >= min_targets and len(values) == 1 and not _ranks_candidates(call):
            name = leaf_name(call.target_path)
            message = f"The targets of {call.function}, {name}, are {call.target_min:.4g} in all {samples:,} samples."
            yield Finding.warning(name, message, at=call, evidence={"value": call.target_min})


def _ranks_candidates(call: Row) -> bool:
    """Whether the classes are no outputs of the last layer, each of which could be favoured by its own weights."""
    if call.function not in OVER_CLASSES:
        return False
    is_from_layer = (call.before_source or call.source) in ("Addmm", "Mm", "Convolution")
    # Older torch tells no shapes, and then the layer may be a scorer.
    return not is_from_layer or not call.source_shape or call.source_shape[1:2] == [1]
