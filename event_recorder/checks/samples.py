"""The samples that engines were given and the losses that took them, for the rules about data."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.text import listing
from event_recorder.trace.wording import number
from event_recorder.views.data import first_batches
from event_recorder.views.incidents import Incident
from event_recorder.views.tables import Row, grouped
from event_recorder.views.weights import may_share_a_model

#: An input with this many different values does not equal another by accident.
RICH_VARIETY = 16
OVER_CLASSES = ("cross_entropy", "linear_cross_entropy", "nll_loss")
BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_SHOWN_INDICES = 64
_EARLIER_BATCHES = 128
FAR = 4.0


def indices_of_step(run: Evidence, at: Row, *, nonfinite: bool = False) -> str:
    """Which samples the batch held in the step or fetch of this row: a sentence with a space in front, or nothing.

    With `nonfinite`, it names just the samples with NaN or infinity, if their places are certain.
    """
    rows = run.rows("batch_indices", engine_id=at.engine_id, engine_run=at.engine_run, iteration=at.iteration)
    batch = max(rows, key=lambda row: bool(row.nonfinite_indices), default=None)
    if batch is None:
        return ""
    if nonfinite and batch.nonfinite_indices:
        shown = listing(map(str, batch.nonfinite_indices), _SHOWN_INDICES)
        return f" The samples that hold them have these indices in the loader's data set: {shown}."
    shown = ", ".join(map(str, batch.indices[:_SHOWN_INDICES]))
    if batch.count > _SHOWN_INDICES:
        shown += f" and {batch.count - _SHOWN_INDICES:,} more, which are in the table batch_indices"
    subject = "The batch that was being fetched" if batch.reason == "fetch" else "The batch"
    return f" {subject} holds these indices of the loader's data set: {shown}."


@view
def passes(run: Evidence) -> dict[int, Row]:
    """The `sample_passes` by id, in the order in which they began.

    Each has its engine's `run`, its `labels` by path, and the `root_iteration` at which it began.
    """
    labels = grouped(run.rows("sample_labels"), "pass_id")
    found = {}
    for row in sorted(run.rows("sample_passes"), key=lambda row: row.pass_id):
        row.run = run.run_of(row)
        row.labels = {label.path: label for label in labels.get(row.pass_id, ())}
        row.root_iteration = row.began
        if row.run is not None:
            found[row.pass_id] = row
    return found


def training_passes(run: Evidence) -> list[Row]:
    return [one for one in passes(run).values() if one.trains]


def data_location(run: Evidence, at: Row) -> str | None:
    """The line that made the loader of this row's engine, if it had just one."""
    lines = {one.location for one in passes(run).values() if one.engine_id == at.engine_id}
    return lines.pop() if len(lines) == 1 else None


def training_of(run: Evidence, evaluation: EngineRun) -> EngineRun | None:
    """The training that an evaluation judges: the one that runs it, else the last of its model, else the next.

    So each fold of a cross-validation is compared with its own training alone.
    """
    earlier = [one for one in run.trainings if one.seq < evaluation.seq]
    running = [one for one in earlier if evaluation.nested and (one.end is None or one.end.seq > evaluation.seq)]
    candidates = [*reversed(earlier), *run.trainings]
    same_model = [one for one in candidates if may_share_a_model(run, one.engine_id, evaluation.engine_id)]
    return next(iter(running[-1:] + same_model), None)


@view
def is_scored(run: Evidence, engine_id: int) -> bool:
    """Whether an engine evaluates. One that only predicts, or extracts features, validates nothing."""
    has_results = any(engine == engine_id for engine, _ in run.metrics) or bool(losses(run, engine_id))
    return has_results and engine_id not in run.trainers


def validations(run: Evidence) -> Iterator[tuple[Row, Row]]:
    """Each scored pass, after the pass over the data that its model was being trained on."""
    for evaluation in passes(run).values():
        if is_scored(run, evaluation.engine_id) and (training := training_of(run, evaluation.run)):
            own = [one for one in training_passes(run) if one.engine_id == training.engine_id]
            of_run = [one for one in own if one.run is training]
            begun = [one for one in of_run if one.pass_id < evaluation.pass_id]
            # A second run on the same loader has no pass of its own.
            earlier = [one for one in own if one.engine_run < training.engine_run]
            if chosen := begun[-1:] or of_run[:1] or earlier[-1:]:
                yield chosen[0], evaluation


@view
def loss_calls(run: Evidence) -> list[list[Row]]:
    """The calls of each of torch's losses, which is a function on a line in an engine. Those of trainers come first."""
    groups = grouped(run.rows("losses"), "engine_id", "function", "location").values()
    return sorted(groups, key=lambda calls: calls[0].engine_id not in run.trainers)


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


def losses(run: Evidence, engine_id: int) -> list[Row]:
    """The calls of torch's losses in one engine."""
    return [call for calls in loss_calls(run) for call in calls if call.engine_id == engine_id]


def class_losses(run: Evidence, engine_id: int) -> dict[str, Row]:
    """The losses that took a leaf of the batch for classes, by that leaf."""
    calls = (call for call in reversed(losses(run, engine_id)) if call.function in OVER_CLASSES + BINARY)
    return {call.target_path: call for call in calls if call.target_path is not None}


def trained_labels(run: Evidence, training: Row) -> list[Row]:
    """The labels that a training pass learns to predict, rather than lengths, tasks or ids.

    With a loss that is hand-written or out of sight, it is the only label beside an input of real numbers.
    """
    if any(loss.target_path is not None for loss in losses(run, training.engine_id)):
        return [label for path, label in training.labels.items() if path in class_losses(run, training.engine_id)]
    inputs = [leaf for leaf in first_batches(run, training.run, 1) if leaf.path not in training.labels]
    if len(inputs) == len(training.labels) == 1 and "float" in inputs[0].dtype:
        return list(training.labels.values())
    return []


def leaf_name(path: str, source: str = "batch") -> str:
    return f"{source}.{path}".rstrip(".")


def batch_beside_earlier(run: Evidence, spike: Incident) -> Iterator[tuple[Row, list[Row]]]:
    """Each leaf of the step's batch, with the same leaf in the latest steps that recorded one."""
    for leaf in run.rows("tensors", ["path", "shape", "min", "max"], source="batch", **spike.step):
        before = spike.run.where & (pc.field("iteration") < leaf.iteration) & (pc.field("source") == "batch")
        latest = run.arrays("tensors", ["seq"], before, path=leaf.path).seq[-_EARLIER_BATCHES:]
        if len(latest):
            yield leaf, run.rows("tensors", ["shape", "min", "max"], seq=latest.tolist())


def far_inputs(run: Evidence, spike: Incident, far: float = FAR) -> Iterator[str]:
    """A sentence for each leaf that lay outside its usual range by `far` times that range's width."""
    for leaf, earlier in batch_beside_earlier(run, spike):
        bounds = np.array([(row.min, row.max) for row in earlier], float)
        if leaf.min is None or not np.isfinite(bounds).all():
            continue
        # The same sample may have come before.
        low, high = np.quantile(bounds[:, 0], 0.1), np.quantile(bounds[:, 1], 0.9)
        if high > low and max(low - leaf.min, leaf.max - high) > far * (high - low):
            found, usual = f"{number(leaf.min)} to {number(leaf.max)}", f"{number(low, 3)} to {number(high, 3)}"
            yield f"{leaf_name(leaf.path)} held values from {found}, and usually from {usual}."
