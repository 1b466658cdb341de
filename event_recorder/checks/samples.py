"""Views of the samples that engines were given, for the rules about data."""

from collections.abc import Iterator

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.text import listing, short_location
from event_recorder.views.tables import Row, grouped

#: An input with this many different values does not equal another by accident.
RICH_VARIETY = 16
_CLASSIFYING = ("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_SHOWN_INDICES = 64


def indices_of_step(run: Evidence, at: Row) -> str:
    """Which samples the batch held in the step or fetch of this row: a sentence with a space in front, or nothing."""
    batch = _batch_at(run, at)
    if batch is None:
        return ""
    shown = ", ".join(map(str, batch.indices[:_SHOWN_INDICES]))
    if batch.count > _SHOWN_INDICES:
        shown += f" and {batch.count - _SHOWN_INDICES:,} more, which are in the table batch_indices"
    subject = "The batch that was being fetched" if batch.reason == "fetch" else "The batch"
    return f" {subject} holds these indices of the loader's data set: {shown}."


def indices_of_nonfinite(run: Evidence, leaf: Row) -> str:
    """Likewise for a row of `tensors`: just the samples that are not finite, if their places are certain."""
    batch = _batch_at(run, leaf)
    if batch is None or not batch.nonfinite_indices:
        return indices_of_step(run, leaf)
    where = "this index" if len(batch.nonfinite_indices) == 1 else "these indices"
    shown = listing(map(str, batch.nonfinite_indices), _SHOWN_INDICES)
    return f" They are at {where} of the loader's data set: {shown}."


def _batch_at(run: Evidence, at: Row) -> Row | None:
    rows = run.rows("batch_indices", engine_id=at.engine_id, engine_run=at.engine_run, iteration=at.iteration)
    return max(rows, key=lambda row: bool(row.nonfinite_indices), default=None)


@view
def passes(run: Evidence) -> dict[int, Row]:
    """The `sample_passes` by id, in the order in which they began.

    Each has its engine's `run`, its `labels` by path, `at` for a finding, and `line`: the best line to point at.
    """
    labels = grouped(run.rows("sample_labels"), "pass_id")
    found = {}
    for row in sorted(run.rows("sample_passes"), key=lambda row: row.pass_id):
        row.run = run.run_of(row)
        if row.run is not None:
            row.labels = {label.path: label for label in labels.get(row.pass_id, ())}
            row.at = Row(engine=row.engine, engine_run=row.engine_run, iteration=row.began)
            row.line = row.location or row.run.location
            found[row.pass_id] = row
    return found


def training_passes(run: Evidence) -> list[Row]:
    return [one for one in passes(run).values() if one.trains]


def evaluation_passes(run: Evidence) -> list[Row]:
    return [one for one in passes(run).values() if one.engine_id not in run.trainers]


def is_whole(one: Row) -> bool:
    """Whether the pass was hashed to its end."""
    return bool(one.batches >= one.available > 0)


def data_location(run: Evidence, at: Row) -> str | None:
    """The line that made the loader of this row's engine, if it had just one; else the line that ran the engine."""
    lines = {one.location for one in passes(run).values() if one.engine_id == at.engine_id}
    return (lines.pop() if len(lines) == 1 else None) or run.run_location(at.engine_id)


def made_at(one: Row) -> str:
    return f" (its loader is made at {short_location(one.location)})" if one.location else ""


@view
def _models(run: Evidence) -> dict[int, set[int]]:
    rows = run.totals("modes", ["engine_id", "model_id"], rows=("seq", "count"))
    return {engine: {row.model_id for row in own} for engine, own in grouped(rows, "engine_id").items()}


def share_a_model(run: Evidence, one: int, other: int) -> bool:
    """Of two engines. True if it is not known."""
    ours, theirs = _models(run).get(one), _models(run).get(other)
    return not ours or not theirs or not ours.isdisjoint(theirs)


def training_of(run: Evidence, evaluation: EngineRun) -> EngineRun | None:
    """The training that an evaluation judges: the one that runs it, else the last of its model, else the next.

    So each fold of a cross-validation is compared with its own training alone.
    """
    if evaluation.start is None:
        return None
    began = evaluation.start.seq
    earlier = [one for one in run.trainings if one.start is None or one.start.seq < began]
    running = [one for one in earlier if evaluation.nested and (one.end is None or one.end.seq > began)]
    later = [one for one in run.trainings if one not in earlier]
    same_model = (one for one in (*earlier[::-1], *later) if share_a_model(run, one.engine_id, evaluation.engine_id))
    return running[-1] if running else next(same_model, None)


def validations(run: Evidence) -> Iterator[tuple[Row, Row]]:
    """Each evaluation pass, with the pass over the data that its model was being trained on."""
    for evaluation in evaluation_passes(run):
        training = training_of(run, evaluation.run)
        if training is None:
            continue
        # A second run on the same loader has no pass of its own.
        own = [one for one in training_passes(run) if one.engine_id == training.engine_id]
        own = [one for one in own if one.engine_run <= training.engine_run]
        begun = [one for one in own if one.pass_id < evaluation.pass_id and one.run is training]
        upcoming = [one for one in own if one.run is training]
        if chosen := begun[-1:] or upcoming[:1] or own[-1:]:
            yield chosen[0], evaluation


@view
def losses(run: Evidence, engine_id: int) -> list[Row]:
    """One row for each way in which an engine called one of torch's losses."""
    if not run.count("losses"):
        return []
    rows = run.rows("losses", ["function", "target_path", "input_shape"], engine_id=engine_id)
    return [own[0] for own in grouped(rows, "function", "target_path").values()]


def class_losses(run: Evidence, engine_id: int) -> dict[str, Row]:
    """The losses that took a leaf of the batch for classes, by that leaf."""
    own = losses(run, engine_id)
    return {loss.target_path: loss for loss in own if loss.function in _CLASSIFYING and loss.target_path is not None}


@view
def first_batch(run: Evidence, engine_run: EngineRun) -> dict[str, Row]:
    """Its leaves in `tensors`, by path."""
    first = run.first("tensors", ["call_seq"], engine_run.where, source="batch")
    leaves = [] if first is None else run.rows("tensors", ["path", "dtype"], call_seq=first.call_seq)
    return {leaf.path: leaf for leaf in leaves}


def trained_labels(run: Evidence, training: Row) -> list[Row]:
    """The labels that a training pass learns to predict, rather than lengths, tasks or ids.

    With a loss that is hand-written or out of sight, it is the only label beside an input of real numbers.
    """
    if targets := class_losses(run, training.engine_id):
        return [label for path, label in training.labels.items() if path in targets]
    if any(loss.target_path is not None for loss in losses(run, training.engine_id)):
        return []
    leaves = first_batch(run, training.run)
    inputs = [leaf for path, leaf in leaves.items() if path not in training.labels]
    is_plain = len(leaves) == 2 and len(inputs) == 1 and "float" in inputs[0].dtype
    return list(training.labels.values()) if is_plain else []


def leaf_name(path: str) -> str:
    return f"batch.{path}" if path else "batch"
