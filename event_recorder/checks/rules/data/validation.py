"""Validation data that is trained on, is unlike the training data, or changes from one evaluation to the next."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.samples import (
    RICH_VARIETY,
    class_losses,
    data_location,
    is_above,
    is_scored,
    leaf_name,
    losses,
    passes,
    trained_labels,
    training_of,
    training_passes,
    validations,
)
from event_recorder.text import plural
from event_recorder.views.data import data_of
from event_recorder.views.weights import trained_between

#: Two passes are of one size if they differ by less than this factor.
_ALIKE = 1.25
#: So much of one set of samples stands for all of it.
_NEARLY_ALL = 0.9


def _size(one: Row) -> float:
    """The samples of a whole pass, estimated from those that were hashed."""
    return float(one.samples * max(one.available / one.batches, 1))


def _compared(run: Evidence, kind: str) -> Iterator[tuple[Row, Row, Row]]:
    """Each training pass and scored pass, with a row that compares them."""
    rows = grouped(run.rows("sample_comparisons", kind=kind), "training_pass_id", "pass_id")
    for training, evaluation in validations(run):
        for row in rows.get((training.pass_id, evaluation.pass_id), ()):
            yield training, evaluation, row


def _repeats(run: Evidence, one: Row, **equal: object) -> list[Row]:
    return run.rows("sample_comparisons", None, None, kind="repeat", pass_id=one.pass_id, **equal)


class Overlap:
    """What a scored pass shares with a training pass."""

    def __init__(self, run: Evidence, training: Row, evaluation: Row, row: Row) -> None:
        self.training = training
        self.evaluation = evaluation
        repeats = _repeats(run, training, path=training.inputs.split(","), by_index=True)
        may_be_augmented = not repeats or any(repeat.changed for repeat in repeats)
        #: Augmentation hides the inputs, so indices are compared.
        by_index = may_be_augmented and (row.shared_indices or 0) > row.shared
        self.shared: int = row.shared_indices if by_index else row.shared
        self.share: float = self.shared / evaluation.samples
        ranks = run.manifest.world_size
        #: The share of the training data that was hashed. Each rank, and each draw with replacement, gets a part.
        self.coverage: float = (training.distinct_indices or training.samples) / _size(training) / ranks
        self.may_be_more = self.coverage < _NEARLY_ALL or (may_be_augmented and not by_index)
        #: The share that a fair split would give, going by how often each side repeats its own inputs.
        self.chance = 0.0
        is_varied = training.variety >= RICH_VARIETY and training.distinct >= max(training.samples / 4, 64)
        if not by_index and not is_varied:
            collisions = (evaluation.equal_pairs + 1) / max(math.comb(evaluation.samples, 2), 1)
            self.chance = min(training.repeated / training.samples, collisions * training.samples)
        is_as_large = any(1 / _ALIKE < _size(evaluation) / _size(training) / share < _ALIKE for share in (1, ranks))
        # One data set may still be split, by samplers.
        is_same_object = training.dataset_id is not None and training.dataset_id == evaluation.dataset_id
        self.is_training_data = is_as_large and self.share >= (1 / 4 if is_same_object else 3 / 4) * self.coverage


@view
def _overlaps(run: Evidence) -> list[Overlap]:
    return [Overlap(run, *compared) for compared in _compared(run, "overlap")]


def _is_training_data(run: Evidence, evaluation: Row) -> bool:
    is_same_set = any(one.dataset_id == evaluation.dataset_id is not None for one in training_passes(run))
    return any(one.evaluation is evaluation and (one.is_training_data or is_same_set) for one in _overlaps(run))


@rule("validation-leak", tables="sample_comparisons")
def validation_samples_are_trained_on(
    run: Evidence, *, min_samples: int = 8, min_share: float = 0.1
) -> Iterator[Finding]:
    """At least `min_samples` of an evaluator's inputs, and a share of `min_share`, are also training inputs: twice
    what chance gives in data with repeated rows. Under augmentation, indices into the data set behind both loaders
    are compared instead. Scoring the training data itself is fine. So is scoring a part or a superset of it, if other
    data is held out."""

    def leaks(overlap: Overlap) -> bool:
        least = max(2 * overlap.chance, overlap.chance + min_share * overlap.coverage)
        return overlap.shared >= min_samples and overlap.share >= least

    held_out = {overlap.training.pass_id for overlap in _overlaps(run) if not leaks(overlap)}
    for overlap in filter(leaks, _overlaps(run)):
        training = overlap.training
        evaluation = overlap.evaluation
        is_part = overlap.share >= _NEARLY_ALL or overlap.may_be_more
        is_superset = overlap.shared >= _NEARLY_ALL * training.distinct
        if overlap.is_training_data or (training.pass_id in held_out and (is_part or is_superset)):
            continue
        message = (
            f"{overlap.shared:,} of the {plural(evaluation.samples, 'sample')} that {evaluation.engine} scores are "
            f"also among the {training.samples:,} that were compared of those that {training.engine} trains on."
        )
        location = evaluation.location if is_superset else training.location
        numbers = {"shared": overlap.shared, "evaluated": evaluation.samples, "trained": training.samples}
        yield Finding.warning(evaluation.engine, message, at=evaluation, location=location, evidence=numbers)


@rule(
    "validation-mismatch",
    tables="sample_comparisons",
    hint="Shuffle or stratify before the split, and map names to class numbers once for both parts.",
)
def validation_classes_are_never_trained(
    run: Evidence, *, min_samples: int = 16, min_share: float = 0.1, rarity: float = 5
) -> Iterator[Finding]:
    """At least `min_samples` of an evaluator's samples, and a share of `min_share`, are of classes that the model has
    an output for and that no training sample has. That is `rarity` times what a long tail of rare classes would give.
    New identities in retrieval, for which there is no output, are fine. So are classes that are trained in turn."""
    for training, evaluation, row in _compared(run, "labels"):
        label = training.labels[row.path]
        loss = class_losses(run, training.engine_id).get(row.path)
        if loss is None or label.classes < 2 or sum(loss.input_shape[1:2]) < label.classes + row.unseen_classes:
            continue
        least_share = max(min_share, rarity * label.singletons / training.samples)
        if row.unseen_samples >= max(min_samples, least_share * evaluation.samples) and _has_all_classes(run, training):
            message = (
                f"{row.unseen_samples:,} of {evaluation.engine}'s {evaluation.samples:,} samples are of "
                f"{plural(row.unseen_classes, 'class')} that {training.engine} never trains on: its "
                f"{training.samples:,} samples have {label.classes} of the model's {loss.input_shape[1]} classes."
            )
            numbers = {"unseen_classes": row.unseen_classes, "unseen_samples": row.unseen_samples}
            yield Finding.warning(evaluation.engine, message, at=evaluation, evidence=numbers)


def _has_all_classes(run: Evidence, training: Row) -> bool:
    """Whether the pass shows which classes the model is ever trained on."""
    is_only_pass = sum(other.engine_id == training.engine_id for other in training_passes(run)) == 1
    is_whole = training.batches >= training.available > 0
    repeats = _repeats(run, training, holds="label", by_index=True)
    changes_task = is_whole and any(repeat.changed or not repeat.compared for repeat in repeats)
    is_representative = data_of(run, training.run).shuffled_by or (is_whole and run.manifest.world_size == 1)
    return bool(is_only_pass and is_representative and not changes_task)


@rule("validation-mismatch", tables="sample_passes.dropped", hint="Give the evaluation's loader drop_last=False.")
def evaluation_drops_samples(run: Evidence, *, dropped_share: float = 0.01) -> Iterator[Finding]:
    """An evaluator's loader leaves out its last, short batch, and with it a share of `dropped_share` of the samples or
    more. The scores then depend on the batch size. Scoring the training loader is fine."""
    for one in passes(run).values():
        is_whole = one.run.steps >= one.available
        total = round(_size(one)) + (one.dropped or 0)
        if is_whole and is_above(one.dropped, dropped_share * total) and is_scored(run, one.engine_id):
            message = (
                f"{one.engine}'s loader has drop_last=True, so {one.dropped} of its {total:,} samples go unscored."
            )
            if not _is_training_data(run, one):
                yield Finding.warning(one.engine, message, at=one, evidence={"dropped": one.dropped, "samples": total})


class Scale:
    """Of an input, over some inspected steps. These are medians, since one batch may have been inspected as odd."""

    def __init__(self, rows: list[Row]) -> None:
        numbers = np.array([[row.mean, row.std, row.min, row.max] for row in rows])
        self.mean, within, self.low, self.high = np.median(numbers, axis=0).tolist()
        self.std = math.hypot(within, np.median(abs(numbers[:, 0] - self.mean)))
        self.size = math.hypot(self.mean, self.std)

    def __str__(self) -> str:
        return f"mean {self.mean:.3g}, std {self.std:.3g}, from {self.low:.3g} to {self.high:.3g}"


@rule(
    "validation-mismatch",
    tables="layer_inputs.path",
    hint="Scale and normalise the validation inputs exactly as the training inputs, by the training set's statistics.",
)
def validation_inputs_have_another_scale(
    run: Evidence, *, ratio: float = 10, normalised_ratio: float = 1.8, min_values: int = 128
) -> Iterator[Finding]:
    """What a model is given in evaluation is `ratio` times larger or smaller than in training, over at least
    `min_values` values of each. Or one side fills the range from 0 to 1, and the other is centred and
    `normalised_ratio` times as wide. It is measured at the model, so scaling inside the step counts."""

    def differ(narrow: Scale, wide: Scale) -> bool:
        fills_unit_range = 0 <= narrow.low < 1 - _NEARLY_ALL and _NEARLY_ALL < narrow.high <= 1
        if fills_unit_range and wide.low < -wide.std / 2 and wide.std >= normalised_ratio * narrow.std:
            return True
        # A later stretch of a time series is narrow and off centre, but its values are of the same size.
        return max(wide.size / narrow.size, narrow.size / wide.size) >= ratio

    usable = (pc.field("nonfinite") == 0) & (pc.field("std") > 0) & ~pc.field("has_graph")
    rows = [row for row in run.rows("layer_inputs", None, usable) if "float" in row.dtype and len(row.shape) > 1]
    inputs = grouped(rows, "engine_id", "model", "layer", "path")
    for (engine_id, *key), evaluated in inputs.items():
        evaluation = run.run_of(evaluated[0])
        if evaluation is None or not is_scored(run, engine_id) or not (training := training_of(run, evaluation)):
            continue
        trained = inputs.get((training.engine_id, *key), [])
        # An evaluator may take turns on the training data and on held-out data.
        for own in list(grouped(evaluated, "engine_run").values())[:4]:
            is_enough = min(sum(math.prod(row.shape) for row in side) for side in (trained, own)) >= min_values
            if is_enough and differ(*sorted([Scale(trained), Scale(own)], key=lambda scale: scale.std)):
                message = (
                    f"{evaluation.engine} gives {own[0].model or 'the model'} inputs of another scale ({Scale(own)}) "
                    f"than {training.engine} does ({Scale(trained)})."
                )
                location = data_location(run, own[0]) or evaluation.location
                yield Finding.warning(evaluation.engine, message, at=own[0], location=location)


@rule("random-validation", tables="sample_comparisons")
def validation_inputs_change(run: Evidence, *, min_samples: int = 16, min_share: float = 0.2) -> Iterator[Finding]:
    """In an evaluator's second pass, a share of `min_share` of at least `min_samples` samples had other inputs and the
    same targets, so its scores differ by chance. Generated data, fresh noise for a denoiser, masked tokens, test-time
    augmentation and scoring the augmented training data are fine."""
    for evaluation in (one for one in passes(run).values() if is_scored(run, one.engine_id)):
        leaves = _repeats(run, evaluation)
        inputs = [leaf for leaf in leaves if leaf.holds in ("floats", "bytes") and leaf.compared >= min_samples]
        leaf = next((leaf for leaf in inputs if leaf.changed >= min_share * leaf.compared), None)
        if leaf is None or not trained_between(run, evaluation, leaf) or _is_training_data(run, evaluation):
            continue
        if target := next(_stable_targets(run, evaluation, leaves), None):
            message = (
                f"In {evaluation.engine}'s second pass over the same data set, {leaf.changed:,} of {leaf.compared:,} "
                f"samples came out differently in {leaf_name(leaf.path)}, while {target} stayed the same."
            )
            yield Finding.warning(evaluation.engine, message, at=leaf, location=evaluation.location)


def _stable_targets(run: Evidence, evaluation: Row, leaves: list[Row]) -> Iterator[str]:
    """The unchanged leaves that the model is trained to predict."""
    targets = {loss.target_path for engine_id in run.trainers for loss in losses(run, engine_id)}
    targets |= {label.path for training in training_passes(run) for label in trained_labels(run, training)}
    for leaf in leaves:
        is_clean_copy = leaf.holds == "floats" and any(other.changed and other.shape == leaf.shape for other in leaves)
        # Without indices, only targets that vary show that the order was the same.
        is_constant = leaf.path in evaluation.labels and evaluation.labels[leaf.path].classes == 1
        if leaf.path in targets and not leaf.changed and not is_clean_copy and (leaf.by_index or not is_constant):
            yield leaf_name(leaf.path)
