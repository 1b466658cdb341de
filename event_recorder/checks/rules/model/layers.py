"""Inputs that carry nothing or are out of scale, and layers that take one axis for another."""

import math
from collections.abc import Iterator

import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule
from event_recorder.checks.samples import (
    losses,
)
from event_recorder.text import plural
from event_recorder.views.data import data_given


@rule("constant-inputs", tables="layer_inputs.path")
def model_input_never_varies(run: Evidence, *, min_steps: int = 32) -> Iterator[Finding]:
    """In at least `min_steps` steps, all that a model is given is the same for every sample and in every inspected
    step. A constant mask beside an input that varies is fine, and so are positions for an embedding."""
    trainers = {training.engine_id for training in run.trainings if training.steps >= min_steps}
    models = grouped(run.rows("layer_inputs", engine_id=trainers, parameter=None), "engine_id", "model", "layer")
    for (engine_id, *_), rows in models.items():
        is_blank = all(row.rows_differ is False and not row.has_graph and row.min is not None for row in rows)
        is_steady = len(grouped(rows, "path", "min", "max")) == len(grouped(rows, "path"))
        # Beside other models, one may well get positions, or the same prompt for every sample.
        is_alone = sum(key[0] == engine_id for key in models) == 1
        is_flat = all(row.min == row.max and "float" in row.dtype for row in rows)
        if is_blank and is_steady and (is_alone or is_flat):
            row = rows[0]
            content = f"all {row.min:.4g}" if row.min == row.max else "one sample over and over"
            message = (
                f"The input of {row.layer or row.model}, of shape {row.shape}, is {content} in each inspected step."
            )
            yield Finding.warning("batch", message, at=row, evidence={"min": row.min, "max": row.max})


@rule("unnormalised-inputs")
def first_layer_gets_large_values(run: Evidence, *, rms: float = 20) -> Iterator[Finding]:
    """In each of a run's first steps, the input of a first trainable layer has a root mean square of `rms` or more, and
    no normalisation layer follows it. Initialisations and default learning rates assume values near 1. One odd batch is
    a `spike`."""
    rows = run.rows("layer_inputs", None, pc.field("std").is_valid(), normalised_next=False)
    for own in grouped(rows, "engine_id", "engine_run", "model", "parameter").values():
        if all(math.hypot(row.mean, row.std) >= rms for row in own):
            row = own[0]
            message = (
                f"The batch reaches the first layer, {run.names([row])[0]}, with values from {row.min:.4g} to "
                f"{row.max:.4g} (mean {row.mean:.4g}, standard deviation {row.std:.4g})."
            )
            yield Finding.warning("batch", message, at=row, evidence={"mean": row.mean, "std": row.std})


def _axes(row: Row) -> tuple[int, int]:
    """What a sequence layer takes for the length and for the batch size."""
    first, second, *rest = row.input_shape
    if not rest:
        return first, 1
    return (second, first) if row.batch_first else (first, second)


@rule("wrong-batch-axis", tables="sequence_layers")
def batch_is_taken_for_sequence(run: Evidence) -> Iterator[Finding]:
    """One of torch's recurrent or attention layers runs along the axis whose size is the batch's, so each sample's
    output depends on its neighbours and not on its own sequence. A sequence-first layer that gets transposed input is
    fine, and so is data in order that may be a series."""
    rows = run.rows("sequence_layers", None, pc.field("batch_size") > 1, engine_id=run.trainers)
    for own in grouped((row for row in rows if len(row.input_shape or ()) in (2, 3)), "engine_id", "location").values():
        # Where both axes could be the batch's, the sizes cannot tell.
        row = next((row for row in own if _axes(row)[1] % row.batch_size), None)
        if row is None or any(_axes(one)[0] != one.batch_size for one in own):
            continue
        length, batch = _axes(row)
        is_shuffled = any(given.shuffled_by for given in data_given(run, row.engine_id))
        targets = [call.target_shape or [] for call in losses(run, row.engine_id) if call.iteration == row.iteration]
        has_label_for_each_row = any(shape[:1] == [length] and shape[1:2] != [batch] for shape in targets)
        if is_shuffled or (batch > 1 and has_label_for_each_row):
            name = row.layer or row.model
            message = (
                f"{name} ({row.type}, batch_first={row.batch_first}) gets {row.input_shape} from a batch of {length}. "
                f"It reads that as {plural(batch, 'sequence')} of length {length}, across the samples."
            )
            yield Finding.of("error" if is_shuffled and batch > 1 else "warning", name, message, at=row)
