"""The `losses` table."""

from collections.abc import Sequence

import torch

from event_recorder.introspect.torch.autograd import inputs_of, node_of, operation, past_views, shape_of_result
from event_recorder.introspect.torch.losses import LossCall, path_in
from event_recorder.introspect.torch.tensors import dtype_name, shape_of, unobserved
from event_recorder.probes.emit import emit
from event_recorder.probes.model.places import Timeline
from event_recorder.runtime.stream import Site
from event_recorder.schema import TABLES
from event_recorder.stats import layers as stats
from event_recorder.stats.columns import MAX, MIN, STD
from event_recorder.stats.numbers import Numbers
from event_recorder.stats.summary import summarise

_COLUMNS = {column.name: index for index, column in enumerate(TABLES["losses"].measured)}
_RANGE = [MIN, MAX, STD]
_CLASSIFYING = ("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


@unobserved
def write_loss(
    call: LossCall,
    location: str | None,
    batch: object,
    timeline: Timeline | None = None,
    model_inputs: Sequence[torch.Tensor] = (),
    raised: bool = False,
) -> None:
    source = past_views(node_of(call.input))
    row = {
        "function": call.function,
        "location": location,
        "reduction": call.reduction,
        "weighted": call.weighted,
        "input_shape": call.shape,
        "log_target": call.log_target,
        "source": source and operation(source),
        "source_shape": shape_of_result(source),
        "input_path": path_in(batch, call.input) if source is None else None,
        "raised": raised,
    }
    if row["source"] == "LogSoftmax":
        before = past_views(inputs_of(source)[0])
        row["before_source"] = operation(before)
        if row["before_source"] == "Softmax":
            source = before  # whose line is then the one to change
    if timeline is not None:
        row["source_location"] = timeline.line_to_change(source)
    numbers = Numbers(1, len(_COLUMNS))
    _put_range(numbers, "input_min", call.input)
    _measure_input(numbers, call)
    if call.target is not None:
        row["target_shape"] = shape_of(call.target)
        row["target_dtype"] = dtype_name(call.target)
        row["target_path"] = path_in(batch, call.target)
        _measure_target(numbers, call, model_inputs)
    emit(Site("losses", row), numbers)


def _measure_input(numbers: Numbers, call: LossCall) -> None:
    values = stats.readable(call.input)
    if values is None or call.class_axis is None:
        return
    _put(numbers, "class_sum_error", *stats.distribution_errors(values, call.class_axis))
    if call.class_axis > 0 and len(values) > 1:
        _put(numbers, "batch_sum_error", *stats.distribution_errors(values, 0))


def _measure_target(numbers: Numbers, call: LossCall, model_inputs: Sequence[torch.Tensor]) -> None:
    target = stats.readable(call.target)
    if target is None:
        return
    if call.ignore_index is None or target.is_floating_point():
        counted = torch.ones((), dtype=torch.bool, device=target.device).expand(target.shape)
        _put_range(numbers, "target_min", target)
    else:
        counted = target.long() != call.ignore_index
        _put(numbers, "target_min", *stats.counted_range(target, counted))
        _put(numbers, "ignored", (~counted).float().mean())
    model_inputs = [one for one in model_inputs if one.device == target.device]
    _put(numbers, "same_as_input", *stats.shift_matches(model_inputs, target, counted))
    _put(numbers, "column_match", stats.column_match(model_inputs, target, rescaled=call.function in _CLASSIFYING))


def _put(numbers: Numbers, first_column: str, *values: torch.Tensor | None) -> None:
    for column, value in enumerate(values, _COLUMNS[first_column]):
        numbers.put((0, column), value)


def _put_range(numbers: Numbers, first_column: str, tensor: torch.Tensor) -> None:
    start = _COLUMNS[first_column]
    numbers.put_from((0, slice(start, start + len(_RANGE))), summarise([tensor]), (0, _RANGE))
