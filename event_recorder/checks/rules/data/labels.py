"""Training labels that come in order, or contradict each other."""

from collections.abc import Iterator

import numpy as np

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.samples import RICH_VARIETY, class_losses, leaf_name, passes, trained_labels, training_passes
from event_recorder.schema import Channel
from event_recorder.text import plural
from event_recorder.views.tables import Row

_NEEDS = Channel.DATA | Channel.OUTPUT | Channel.OPTIM
_TABLES = ["sample_labels", "losses"]
_ORDER_EFFECTS = ["not-learning", "learning-rate-too-high", "bad-targets", "exploding-gradients"]
_ORDER_HINT = "Give the training DataLoader shuffle=True, or shuffle the samples before they are cut into batches."


@rule("unshuffled-data", needs=_NEEDS, tables=_TABLES, explains=_ORDER_EFFECTS, hint=_ORDER_HINT)
def classes_come_one_after_another(
    run: Evidence, *, min_batches: int = 8, min_minority: float = 0.15, rarity: float = 5
) -> Iterator[Finding]:
    """Over at least `min_batches` training batches, each class comes in one unbroken block, so the model learns the
    latest class and forgets the others. Shuffled, the label would change `rarity` times as often, and at a share of
    `min_minority` of the samples or more. Rare positives, and a time series whose states recur, are fine."""
    for training in training_passes(run):
        for label in trained_labels(run, training):
            expected = (1 - label.chance) * training.samples
            in_blocks = label.changes == label.classes - 1 and 1 - label.chance >= min_minority
            if training.batches >= min_batches and in_blocks and expected >= rarity * max(label.changes, 4):
                yield Finding.warning(
                    training.engine,
                    f"{training.engine}'s samples come class by class: {leaf_name(label.path)} has "
                    f"{label.classes} classes and changes {plural(label.changes, 'time')} in {training.samples:,} "
                    f"samples, where shuffling would give about {expected:,.0f}. {label.uniform_batches} of "
                    f"{training.batches} batches hold one class.",
                    at=training.at,
                    location=training.line,
                    evidence={"classes": label.classes, "changes": label.changes, "samples": training.samples},
                )


@rule("unshuffled-data", needs=_NEEDS, tables=_TABLES, explains=_ORDER_EFFECTS, hint=_ORDER_HINT)
def batches_come_class_by_class(
    run: Evidence, *, min_batches: int = 16, uniform: float = 0.8, min_minority: float = 0.15
) -> Iterator[Finding]:
    """Where the hashed samples cannot tell, as they are on a device or all of the first class: in a first epoch of at
    least `min_batches` batches, a share of `uniform` hold one class, and no class comes back. The largest class leaves
    a share of `min_minority` to the others."""
    for training in run.trainings:
        own = [one for one in training_passes(run) if one.run is training]
        for path in class_losses(run, training.engine_id) if training.engine_run == 1 else ():
            if any(path not in one.labels or one.labels[path].classes > 1 for one in own):
                continue
            batches = run.arrays("tensors", ["min", "max"], training.where, source="batch", path=path, epoch=1)
            classes = batches.min[batches.min == batches.max]
            if len(classes) < max(min_batches, uniform * len(batches.min)):
                continue
            sizes = np.unique(classes, return_counts=True)[1]
            if np.count_nonzero(np.diff(classes)) == len(sizes) - 1 and sizes.max() <= (1 - min_minority) * len(
                classes
            ):
                yield Finding.warning(
                    training.engine,
                    f"{training.engine}'s samples come class by class: {len(classes):,} of {len(batches.min):,} "
                    f"batches hold one class in {leaf_name(path)}, and none of the {len(sizes)} classes comes back.",
                    at=Row(engine=training.engine, engine_run=training.engine_run, iteration=1),
                    location=own[0].line if own else training.location,
                    evidence={"classes": len(sizes), "uniform_batches": len(classes), "batches": len(batches.min)},
                )


def _has_learned(run: Evidence, training: Row) -> bool:
    loss = run.loss(training.run).values
    quarter = len(loss) // 4
    return bool(quarter and np.mean(loss[-quarter:]) < 0.8 * np.mean(loss[:quarter]))


@rule(
    "conflicting-labels",
    needs=_NEEDS,
    tables=_TABLES,
    explains=["not-learning"],
    hint="Open two samples with different labels and compare them. Check the paths and indices in __getitem__.",
)
def equal_inputs_have_different_labels(
    run: Evidence, *, min_pairs: int = 16, min_repeated: float = 0.25, margin: float = 0.1
) -> Iterator[Finding]:
    """A share of `min_repeated` of the training inputs occur more than once, and their labels agree half as often as
    those of any two samples, where chance alone would give `min_pairs` agreeing pairs. For inputs that are too varied
    to be equal by accident, it is enough that they agree no more than `margin` of the way from chance to always.
    Noisy votes, oversampling and tables with few distinct rows are fine."""
    for training in training_passes(run):
        if training.distinct < 2 or training.repeated < min_repeated * training.samples:
            continue
        if not training.exact and _has_learned(run, training):  # they differ in values that were not hashed
            continue
        for label in trained_labels(run, training):
            if label.classes < 2 or label.chance * (label.equal_pairs or 0) < min_pairs:
                continue
            agreement = label.agreeing_pairs / label.equal_pairs
            is_random = training.variety >= RICH_VARIETY and agreement <= label.chance + margin * (1 - label.chance)
            if is_random or agreement <= label.chance / 2:
                yield Finding.warning(
                    leaf_name(label.path),
                    f"{training.engine}'s {training.samples:,} samples have only {training.distinct:,} different "
                    f"inputs. Equal inputs have the same label in {agreement:.0%} of {label.equal_pairs:,} pairs, "
                    f"where chance alone would give {label.chance:.0%}.",
                    at=training.at,
                    location=training.line,
                    evidence={"distinct": training.distinct, "agreement": agreement, "chance": label.chance},
                )


@rule(
    "conflicting-labels",
    needs=_NEEDS,
    tables=[*_TABLES, "sample_repeats"],
    explains=["not-learning"],
    hint="Shuffle inputs and labels with one permutation, or leave the shuffling to the DataLoader.",
)
def labels_change_between_epochs(run: Evidence, *, min_samples: int = 32, share: float = 0.75) -> Iterator[Finding]:
    """Of at least `min_samples` inputs that came again in the second pass, so many had another label that it is a
    share of `share` of what labels drawn at random would give. Pseudo-labels that are refined change less."""
    for repeat in run.rows("sample_repeats", holds="label"):
        training = passes(run).get(repeat.pass_id)
        if training is None or not training.trains or (repeat.recognised or 0) < min_samples:
            continue
        for label in trained_labels(run, training):
            at_random = (1 - label.chance) * repeat.recognised
            is_random = repeat.relabelled >= max(share * at_random, min_samples / 4)
            if label.path == repeat.path and is_random and not _has_learned(run, training):
                yield Finding.warning(
                    leaf_name(label.path),
                    f"Of {repeat.recognised:,} inputs that {training.engine} met again in its second pass, "
                    f"{repeat.relabelled:,} had another label. Labels drawn at random would give {at_random:,.0f}.",
                    at=training.at,
                    location=training.line,
                    evidence={"recognised": repeat.recognised, "relabelled": repeat.relabelled},
                )
