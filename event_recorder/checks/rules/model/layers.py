"""Models whose input carries nothing, and layers that take one axis for another."""

import math
from collections.abc import Iterator

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.model.losses import MISTRAINED
from event_recorder.schema import Channel
from event_recorder.text import plural
from event_recorder.views.tables import Row, grouped

_NO_SIGNAL = [
    *MISTRAINED,
    *("repeated-batches", "conflicting-labels", "validation-leak", "validation-mismatch", "unnormalised-inputs"),
    "evaluated-model-not-trained",
]
_CONSTANT_HINT = (
    "Look at how the inputs are read and scaled: an integer division, a cast, a clamp or an index that never changes."
)


def layer_label(row: Row) -> str:
    """A layer's name, or its model's if it is the model."""
    return str(row.layer or row.model)


@view
def _trained_inputs(run: Evidence) -> list[list[Row]]:
    """The inputs of each outermost module that a trainer calls."""
    rows = run.rows("model_inputs", engine_id=run.trainers)
    return list(grouped(rows, "engine_id", "model", "layer").values())


def _is_blank(row: Row) -> bool:
    """It has several samples, and they are all alike."""
    return row.rows_differ is False and not row.has_graph and row.min is not None


def _constant_input(run: Evidence, row: Row, description: str, steps: int, min_steps: int) -> Finding:
    trained = sum(one.steps for one in run.engine_runs if one.engine_id == row.engine_id)
    return Finding.of(
        "warning" if trained >= min_steps else "note",
        "batch",
        f"{description} in each of the {steps} steps that were inspected. The model has nothing to learn from.",
        at=row,
        location=getattr(row, "location", None) or run.run_location(row.engine_id),
        evidence={"min": row.min, "max": row.max, "steps": steps},
    )


@rule("constant-inputs", needs=Channel.OUTPUT, tables="model_inputs", explains=_NO_SIGNAL, hint=_CONSTANT_HINT)
def model_input_never_varies(run: Evidence, *, min_steps: int = 32) -> Iterator[Finding]:
    """All that a model is given is the same for every sample and in every inspected step. A constant mask beside an
    input that varies is fine, and so are positions for an embedding, and training on one whole batch. Below
    `min_steps` steps it is a note, since tests train on such data."""
    everything = _trained_inputs(run)
    for rows in everything:
        row, steps = rows[0], len({(row.engine_run, row.iteration) for row in rows})
        is_alone = sum(other[0].engine_id == row.engine_id for other in everything) == 1
        if steps < 2 or not all(map(_is_blank, rows)):
            continue
        # Beside other models, one may well get positions, or the same prompt for every sample.
        if not is_alone and not all(one.min == one.max and "float" in one.dtype for one in rows):
            continue
        # The last batch may be smaller, so sums would differ where the extremes do not.
        if len({(one.path, one.min, one.max) for one in rows}) == len({one.path for one in rows}):
            content = f"is all {row.min:.4g}" if row.min == row.max else "is one sample over and over"
            description = f"The input of {layer_label(row)}, of shape {row.shape}, {content}"
            yield _constant_input(run, row, description, steps, min_steps)


@rule("constant-inputs", needs=Channel.OPTIM, explains=_NO_SIGNAL, hint=_CONSTANT_HINT)
def first_layers_get_one_value(run: Evidence, *, min_steps: int = 32) -> Iterator[Finding]:
    """The input is flattened inside the model: every first trainable layer gets a single value in the first steps.
    Below `min_steps` steps it is a note."""
    for engine_id, rows in grouped(run.rows("layer_inputs"), "engine_id").items():
        steps = len({(row.engine_run, row.iteration) for row in rows})
        is_flat = all(row.min is not None and row.min == row.max and math.prod(row.shape[:1]) > 1 for row in rows)
        if steps < 2 or not is_flat or len({row.min for row in rows}) > 1:
            continue
        given = [row for inputs in _trained_inputs(run) for row in inputs if row.engine_id == engine_id]
        # The graph does not show tokens, nor an input that is differentiated, as a first layer's input.
        has_tokens = run.first("layers", [], engine_id=engine_id, type=["Embedding", "EmbeddingBag"]) is not None
        if has_tokens or any(row.has_graph for row in given):
            continue
        if not (given and _is_blank(given[0])):  # blank batches are the other rule's, which sees later steps too
            description = f"The input of the first layer, {run.names(rows)[0]}, is all {rows[0].min:.4g}"
            yield _constant_input(run, rows[0], description, steps, min_steps)


def _axes(row: Row) -> tuple[int, int] | None:
    """What a sequence layer takes for the length and for the batch size."""
    shape: list[int] = row.input_shape or []
    if len(shape) == 2:
        return shape[0], 1
    return None if len(shape) != 3 else (shape[1], shape[0]) if row.batch_first else (shape[0], shape[1])


def _takes_batch_for_time(row: Row) -> bool | None:
    """None if the sizes cannot tell."""
    axes = _axes(row)
    if axes is None or (row.batch_size or 0) < 2:
        return None
    length, batch = axes
    if length != row.batch_size:
        return False
    return None if batch % row.batch_size == 0 else True


def _severity(run: Evidence, row: Row, batch: int) -> Severity:
    """Rows that come in order may be the steps of a series, or of several side by side."""
    if any(load.engine_id == row.engine_id and load.shuffled_by for load in run.loads):
        return "error" if batch > 1 else "warning"
    losses = run.rows("losses", ["target_shape"], engine_id=row.engine_id, iteration=row.iteration)
    has_label_for_each_row = any((loss.target_shape or [0])[0] == row.batch_size for loss in losses) and not any(
        (loss.target_shape or [])[:2] == [row.batch_size, batch] for loss in losses
    )
    return "warning" if batch > 1 and has_label_for_each_row else "note"


@rule(
    "wrong-batch-axis",
    needs=Channel.OUTPUT,
    tables="sequence_layers",
    explains=MISTRAINED,
    hint="Set batch_first to match the input, or swap its first two axes.",
)
def batch_is_taken_for_sequence(run: Evidence) -> Iterator[Finding]:
    """One of torch's recurrent or attention layers runs along the axis whose size is the batch's, so each sample's
    output depends on its neighbours and not on its own sequence. A sequence-first layer that gets transposed input is
    fine. It is a note if the data is not shuffled and may be a series in order."""
    layers = grouped(run.rows("sequence_layers", engine_id=run.trainers), "engine_id", "model", "layer")
    wrong = []
    for rows in layers.values():
        telling = [row for row in rows if _takes_batch_for_time(row) is not None]
        if telling and all(map(_takes_batch_for_time, telling)):
            wrong.append(telling[0])
    for row, *_ in grouped(wrong, "engine_id", "location").values():
        length, batch = _axes(row) or (0, 0)
        name = layer_label(row)
        if batch == 1:
            hint = "Give it three axes, [batch, length, features], and set batch_first=True."
        else:
            hint = f"Set batch_first={not row.batch_first}, or swap the first two axes of its input."
        yield Finding.of(
            _severity(run, row, batch),
            name,
            f"{name} ({row.type}, batch_first={row.batch_first}) gets {row.input_shape} from a batch of "
            f"{row.batch_size}. It reads that as {plural(batch, 'sequence')} of length {length}, across the samples.",
            at=row,
            location=row.location,
            hint=hint,
            evidence={"input_shape": row.input_shape, "batch_size": row.batch_size},
        )
