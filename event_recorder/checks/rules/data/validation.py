"""Validation data that is trained on, is unlike the training data, or changes from one evaluation to the next."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.samples import (
    RICH_VARIETY,
    class_losses,
    evaluation_passes,
    is_whole,
    leaf_name,
    losses,
    made_at,
    passes,
    trained_labels,
    training_of,
    training_passes,
    validations,
)
from event_recorder.schema import Channel
from event_recorder.text import plural
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.DATA | Channel.OUTPUT | Channel.OPTIM
_EFFECTS = ["early-stopping-misfire"]


def _is_scored(run: Evidence, engine_id: int) -> bool:
    """An engine that only predicts, or extracts features, validates nothing."""
    return any(engine == engine_id for engine, _ in run.metrics) or bool(losses(run, engine_id))


def _size(one: Row) -> float:
    """The samples of a whole pass, estimated from those that were hashed."""
    return float(one.samples * max(one.available / one.batches, 1))


@dataclass(frozen=True)
class Overlap:
    training: Row
    evaluation: Row
    shared: int
    #: Augmentation hides the inputs, so indices were compared.
    by_index: bool
    ranks: int

    @property
    def share(self) -> float:
        return float(self.shared / self.evaluation.samples)

    @property
    def coverage(self) -> float:
        """The share of the training data that was hashed. Each rank, and each draw with replacement, gets a part."""
        return float((self.training.distinct_indices or self.training.samples) / _size(self.training) / self.ranks)

    @property
    def chance(self) -> float:
        """The share that a fair split would give, going by how often each side repeats its own inputs."""
        training, evaluation = self.training, self.evaluation
        if self.by_index:
            return 0
        if training.variety >= RICH_VARIETY and training.distinct >= max(training.samples / 4, 64):
            return 0  # copies, as oversampling before the split makes
        pairs = max(evaluation.samples * (evaluation.samples - 1) / 2, 1)
        return float(min(training.repeated / training.samples, (evaluation.equal_pairs + 1) / pairs * training.samples))

    @property
    def is_training_data(self) -> bool:
        trained, evaluated = _size(self.training), _size(self.evaluation)
        is_as_large = any(0.8 < evaluated / size < 1.25 for size in (trained, trained * self.ranks))
        is_same_object = self.training.dataset_id is not None and self.training.dataset_id == self.evaluation.dataset_id
        # One data set may still be split, by samplers.
        return is_as_large and self.share >= (0.25 if is_same_object else 0.75) * self.coverage


@view
def _overlaps(run: Evidence) -> list[Overlap]:
    rows = {(row.training_pass, row.evaluation_pass): row for row in run.rows("sample_overlaps")}
    overlaps = []
    for training, evaluation in validations(run) if rows else ():
        row = rows.get((training.pass_id, evaluation.pass_id))
        if row is not None and _is_scored(run, evaluation.engine_id):
            by_index = (row.shared_indices or 0) > row.shared and _is_augmented(run, training)
            shared = row.shared_indices if by_index else row.shared
            overlaps.append(Overlap(training, evaluation, shared, by_index, run.manifest.world_size))
    return overlaps


def _is_augmented(run: Evidence, training: Row) -> bool:
    """Or not known to be free of it."""
    repeats = run.rows("sample_repeats", pass_id=training.pass_id, path=training.inputs.split(","), by_index=True)
    return not repeats or any(repeat.changed for repeat in repeats)


@rule(
    "validation-leak",
    needs=_NEEDS,
    tables=["sample_overlaps", "losses"],
    hint="Split once, before any copying or oversampling, and build both loaders from that split.",
)
def validation_samples_are_trained_on(
    run: Evidence, *, min_samples: int = 8, min_share: float = 0.1
) -> Iterator[Finding]:
    """At least `min_samples` of an evaluator's inputs, and a share of `min_share`, are also training inputs: twice
    what chance gives in data with repeated rows. Under augmentation, indices into the data set behind both loaders
    are compared instead. The scores then flatter the model. It is a note for an evaluator on
    the training data itself, and for one on a part or a superset of it if other data is held out."""

    def leaks(overlap: Overlap) -> bool:
        least = max(2 * overlap.chance, overlap.chance + min_share * overlap.coverage)
        return overlap.shared >= min_samples and overlap.share >= least

    overlaps = _overlaps(run)
    held_out = {overlap.training.pass_id for overlap in overlaps if not leaks(overlap)}
    findings: dict[tuple[str, bool], Finding] = {}
    for overlap in filter(leaks, overlaps):
        training, evaluation = overlap.training, overlap.evaluation
        may_be_more = overlap.coverage < 0.9 or (_is_augmented(run, training) and not overlap.by_index)
        is_part = overlap.share >= 0.9 or may_be_more
        is_superset = overlap.shared >= 0.9 * training.distinct
        is_meant = overlap.is_training_data or (training.pass_id in held_out and (is_part or is_superset))
        message = (
            f"{overlap.shared:,} of the {plural(evaluation.samples, 'sample')} that {evaluation.engine} scores"
            f"{made_at(evaluation)} are also among the {training.samples:,} "
            f"{'' if is_whole(training) else 'first '}that {training.engine} trains on."
        )
        if training.pass_id not in held_out:
            message += " No evaluator scores data that is held out."
        finding = Finding.of(
            "note" if is_meant else "warning",
            evaluation.engine,
            message,
            at=evaluation.at,
            location=evaluation.line if is_meant or is_superset else training.line,
            evidence={"shared": overlap.shared, "evaluated": evaluation.samples, "trained": training.samples},
        )
        findings.setdefault((evaluation.engine, is_meant), finding)
    yield from findings.values()


@rule(
    "validation-mismatch",
    needs=_NEEDS,
    tables=["label_overlaps", "losses"],
    explains=_EFFECTS,
    hint="Shuffle or stratify before the split, and map names to class numbers once for both parts.",
)
def validation_classes_are_never_trained(
    run: Evidence, *, min_samples: int = 16, min_share: float = 0.1, rarity: float = 5
) -> Iterator[Finding]:
    """At least `min_samples` of an evaluator's samples, and a share of `min_share`, are of classes that the model has
    an output for and that no training sample has. That is `rarity` times what a long tail of rare classes would give.
    New identities in retrieval, for which there is no output, are fine. So are classes that are trained in turn."""
    unseen = grouped(run.rows("label_overlaps"), "training_pass", "evaluation_pass")
    reported = set()
    for training, evaluation in validations(run) if unseen else ():
        if evaluation.engine in reported or not _is_scored(run, evaluation.engine_id):
            continue
        if not _stands_for_all_training(run, training):
            continue
        for row in unseen.get((training.pass_id, evaluation.pass_id), ()):
            label, loss = training.labels[row.path], class_losses(run, training.engine_id).get(row.path)
            if loss is None or len(loss.input_shape) < 2 or loss.input_shape[1] < label.classes + row.unseen_classes:
                continue
            share = row.unseen_samples / evaluation.samples
            if row.unseen_samples < min_samples or share < max(min_share, rarity * label.singletons / training.samples):
                continue
            reported.add(evaluation.engine)
            yield Finding.warning(
                evaluation.engine,
                f"{row.unseen_samples:,} of {evaluation.engine}'s {evaluation.samples:,} samples are of "
                f"{plural(row.unseen_classes, 'class')} that {training.engine} never trains on: its "
                f"{training.samples:,} samples{made_at(training)} have {label.classes} of the model's "
                f"{loss.input_shape[1]} classes.",
                at=evaluation.at,
                location=evaluation.line,
                evidence={"unseen_classes": row.unseen_classes, "unseen_samples": row.unseen_samples},
            )


def _stands_for_all_training(run: Evidence, training: Row) -> bool:
    """Whether the pass shows which classes the model is ever trained on."""
    if any(other.engine_id == training.engine_id and other is not training for other in training_passes(run)):
        return False
    repeats = run.rows("sample_repeats", pass_id=training.pass_id, holds="label", by_index=True)
    if any(repeat.changed or not repeat.compared for repeat in repeats) and is_whole(training):
        return False  # the data set is switched from task to task in place
    is_shuffled = any(load.shuffled_by for load in run.loads if run.run_of(load) is training.run)
    is_split_over_ranks = run.manifest.world_size > 1
    return is_shuffled or (is_whole(training) and not is_split_over_ranks)


@dataclass(frozen=True)
class Scale:
    """Of an input, over the inspected steps of one engine."""

    mean: float
    std: float
    low: float
    high: float

    @classmethod
    def of(cls, rows: list[Row]) -> "Scale":
        means, stds = np.array([row.mean for row in rows]), np.array([row.std for row in rows])
        low, high = min(row.min for row in rows), max(row.max for row in rows)
        return cls(float(means.mean()), float(np.sqrt(np.mean(stds**2) + means.var())), low, high)

    @property
    def size(self) -> float:
        return float(np.hypot(self.mean, self.std))

    @property
    def fills_unit_range(self) -> bool:
        return 0 <= self.low <= 0.1 and 0.9 <= self.high <= 1

    @property
    def is_standardised(self) -> bool:
        return abs(self.mean) < 0.25 and 0.75 < self.std < 1.33

    def __str__(self) -> str:
        return f"mean {self.mean:.3g}, std {self.std:.3g}, from {self.low:.3g} to {self.high:.3g}"


def _differ(one: Scale, other: Scale, ratio: float) -> bool:
    narrow, wide = sorted((one, other), key=lambda scale: scale.std)
    if narrow.fills_unit_range and wide.low < -0.25 and wide.std >= 1.8 * narrow.std:
        return True  # one side lacks Normalize, which at its mildest doubles the spread
    if narrow.is_standardised and wide.std >= ratio / 2.5 * narrow.std:
        return True
    small, large = sorted((one.size, other.size))
    # A later stretch of a time series is narrow and off centre, but its values are of the same size.
    return large >= ratio * small or (wide.std >= ratio * narrow.std and large >= ratio / 2 * small)


@rule(
    "validation-mismatch",
    needs=_NEEDS,
    tables=["model_inputs", "losses", "sample_passes"],
    explains=_EFFECTS,
    hint="Scale and normalise the validation inputs exactly as the training inputs, by the training set's statistics.",
)
def validation_inputs_have_another_scale(
    run: Evidence, *, ratio: float = 10, min_values: int = 128
) -> Iterator[Finding]:
    """What a model is given in evaluation is `ratio` times larger or smaller than in training, or only one of the two
    is normalised, over at least `min_values` values of each. It is measured at the model, so scaling inside the step
    counts. Augmentation, and the drift of a time series, change the scale by less."""
    if not run.count("model_inputs") or not run.evaluations:
        return
    columns = ["model", "layer", "path", "shape", "dtype", "mean", "std", "min", "max"]
    usable = (pc.field("nonfinite") == 0) & (pc.field("std") > 0) & ~pc.field("has_graph")
    rows = [row for row in run.rows("model_inputs", columns, usable) if "float" in row.dtype and len(row.shape) > 1]
    by_engine = {engine: grouped(own, "model", "layer", "path") for engine, own in grouped(rows, "engine_id").items()}
    for engine_id, evaluations in grouped(run.evaluations, "engine_id").items():
        training = training_of(run, evaluations[0])
        if training is None or not _is_scored(run, engine_id):
            continue
        for key, evaluated in by_engine.get(engine_id, {}).items():
            trained = by_engine.get(training.engine_id, {}).get(key, [])
            # An evaluator may take turns on the training data and on held-out data.
            for own in list(grouped(evaluated, "engine_run").values())[:4]:
                if min(sum(np.prod(row.shape) for row in side) for side in (trained, own)) < min_values:
                    continue
                scales = Scale.of(trained), Scale.of(own)
                if _differ(*scales, ratio):
                    yield _scale_finding(run, training.engine, own[0], *scales)
                    return


def _scale_finding(run: Evidence, trainer: str, first: Row, trained: Scale, evaluated: Scale) -> Finding:
    evaluation = run.run_of(first)
    line = next((one.line for one in evaluation_passes(run) if one.run is evaluation), None)
    return Finding.warning(
        first.engine,
        f"{first.engine} gives {first.model or 'the model'} inputs of another scale ({evaluated}) than {trainer} does "
        f"({trained}).",
        at=first,
        location=line or run.run_location(first.engine_id),
        evidence={
            "training_mean": trained.mean,
            "training_std": trained.std,
            "validation_mean": evaluated.mean,
            "validation_std": evaluated.std,
        },
    )


def _has_trained_between(run: Evidence, first: Row, second: Row) -> bool:
    between = (pc.field("seq") > first.seq) & (pc.field("seq") < second.seq)
    return run.first("backward_calls", [], between) is not None


@rule(
    "random-validation",
    needs=_NEEDS,
    tables=["sample_repeats", "losses"],
    explains=_EFFECTS,
    hint="Give the validation set a transform of its own, without the random steps. Subsets share their parent's.",
)
def validation_inputs_change(run: Evidence, *, min_samples: int = 16, min_share: float = 0.2) -> Iterator[Finding]:
    """In an evaluator's second pass, a share of `min_share` of at least `min_samples` samples had other inputs and the
    same targets, so its scores differ by chance. It is a note if the targets changed too, as they do in generated data,
    if nothing was trained in between, as in test-time augmentation, or if it is the training data that is scored.
    Masking tokens afresh is fine."""
    for pass_id, leaves in grouped(run.rows("sample_repeats"), "pass_id").items():
        evaluation = passes(run).get(pass_id)
        if evaluation is None or evaluation.engine_id in run.trainers or not _is_scored(run, evaluation.engine_id):
            continue
        inputs = [leaf for leaf in leaves if leaf.holds in ("floats", "bytes")]
        changed = [
            leaf for leaf in inputs if leaf.compared >= min_samples and leaf.changed >= min_share * leaf.compared
        ]
        if not changed:
            continue
        leaf, stable = changed[0], _stable_targets(run, evaluation, leaves)
        is_generated = any(other.holds in ("label", "number") and other.changed for other in leaves)
        if not stable and (is_generated or not leaf.by_index):
            continue
        is_held_out = not any(one.evaluation.pass_id == pass_id and one.is_training_data for one in _overlaps(run))
        yield Finding.of(
            "warning" if stable and is_held_out and _has_trained_between(run, evaluation, leaf) else "note",
            evaluation.engine,
            f"In {evaluation.engine}'s second pass over the same data set, {leaf.changed:,} of {leaf.compared:,} "
            f"samples came out differently in {leaf_name(leaf.path)}"
            + (f", while {leaf_name(stable[0])} stayed the same." if stable else "."),
            at=leaf,
            location=evaluation.line,
            evidence={"changed": leaf.changed, "compared": leaf.compared},
        )


def _stable_targets(run: Evidence, evaluation: Row, leaves: list[Row]) -> list[str]:
    """The unchanged leaves that the model is trained to predict, other than a clean copy of a noisy input."""
    targets = {loss.target_path for engine_id in run.trainers for loss in losses(run, engine_id)}
    targets |= {label.path for training in training_passes(run) for label in trained_labels(run, training)}
    noisy = [leaf.shape for leaf in leaves if leaf.changed]
    stable = [leaf for leaf in leaves if not leaf.changed and leaf.path in targets]
    stable = [leaf for leaf in stable if leaf.holds != "floats" or leaf.shape not in noisy]
    # Without indices, only targets that vary show that the order was the same.
    constant = {path for path, label in evaluation.labels.items() if label.classes == 1}
    return [leaf.path for leaf in stable if leaf.by_index or leaf.path not in constant]
