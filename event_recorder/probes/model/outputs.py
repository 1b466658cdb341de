"""What the calls of modules show: `layers` and `sequence_layers`, and rows of `layer_inputs` and `operations`."""

from collections import Counter
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

from event_recorder.identity import is_a
from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.layers import LayerName, bounds_of
from event_recorder.introspect.torch.modules import is_training, unwrapped
from event_recorder.introspect.torch.tensors import dtype_name, shape_of, unobserved
from event_recorder.probes.emit import emit
from event_recorder.runtime.rows import write_pending, write_row
from event_recorder.runtime.stream import Site
from event_recorder.schema import TABLES, Channel, Row
from event_recorder.stats.columns import SPARE, SPREAD
from event_recorder.stats.layers import readable, rows_differ, zero_and_saturated
from event_recorder.stats.numbers import Numbers, is_null
from event_recorder.stats.summary import measure

#: A cell in a loop over time is called thousands of times.
MAX_CALLS = 4
MAX_LAYERS = 4096
_MAX_INPUTS = 8
_LAYER_COLUMNS = SPREAD + bytes([SPARE, SPARE])
INPUT_COLUMNS = SPREAD + bytes([SPARE])


@dataclass
class ModuleCall:
    #: An id, as the frame itself would keep the module's inputs alive after the call.
    frame_id: int
    module: nn.Module
    name: LayerName
    location: str | None
    #: Which call of this module in the step, from 1.
    number: int
    made_at: str | None = None
    #: Its row in `layers`, if it gets one, and that row's numbers.
    row: Row | None = None
    numbers: Numbers | None = None
    #: Stands for that row until all of the step's are written, in case the process dies first.
    draft: Site | None = None

    def columns(self) -> Row:
        return {**self.name._asdict(), "type": type(unwrapped(self.module)).__name__, "location": self.location}


class LayerRows:
    """The rows of one inspected step. They are written together, outer modules before the ones that they call."""

    def __init__(self) -> None:
        self._calls: Counter[int] = Counter()
        self._unwritten: list[ModuleCall] = []
        self._count = 0
        self.cut_short = False

    def count_call(self, module: nn.Module) -> int:
        self._calls[id(module)] += 1
        return self._calls[id(module)]

    @unobserved
    def begin(self, call: ModuleCall, depth: int, given: torch.Tensor | None) -> None:
        if call.number > MAX_CALLS:
            return
        if self._count == MAX_LAYERS:
            self.cut_short = True
            return
        self._count += 1
        call.row = call.columns() | {"depth": depth, "call": call.number, "training": is_training(call.module)}
        call.row["input_shape"] = None if given is None else shape_of(given)
        self._unwritten.append(call)
        call.draft = Site("layers", call.row)
        write_pending(call.draft)

    @unobserved
    def end(self, call: ModuleCall, output: torch.Tensor | None) -> None:
        """The statistics are taken now, since the next layer may work in place."""
        if call.row is None or output is None:
            return
        call.row |= {"shape": shape_of(output), "dtype": dtype_name(output)}
        call.numbers = measure([output], _LAYER_COLUMNS)
        if (values := readable(output)) is not None:
            for column, share in enumerate(zero_and_saturated(values, bounds_of(call.module)), len(SPREAD)):
                call.numbers.put((0, column), share)
        if call.draft is not None:
            call.draft.amend(**call.row, **_on_host(call.numbers))

    def write(self) -> None:
        calls, self._unwritten = self._unwritten, []
        numbers = Numbers(len(calls), len(_LAYER_COLUMNS))
        for index, call in enumerate(calls):
            if call.draft is not None:
                call.draft.withdraw()
            if call.numbers is not None:
                numbers.put_from(index, call.numbers, 0)
        if calls:
            emit(Site("layers", *(call.row or {} for call in calls)), numbers)


def _on_host(numbers: Numbers) -> Row:
    """A layer's measured columns, unless they have yet to come from a device."""
    if numbers.waiting:
        return {}
    values = numbers.result()[0]
    cells = zip(TABLES["layers"].measured, values.tolist(), is_null(values).tolist(), strict=True)
    return {column.name: int(value) if column.kind == "int" else value for column, value, null in cells if not null}


@unobserved
def write_model_inputs(call: ModuleCall, inputs: list[tuple[str, torch.Tensor]]) -> None:
    inputs = inputs[:_MAX_INPUTS]
    numbers = measure([tensor for _, tensor in inputs], INPUT_COLUMNS)
    rows = []
    for index, (path, tensor) in enumerate(inputs):
        described = {"path": path, "shape": shape_of(tensor), "dtype": dtype_name(tensor)}
        rows.append(call.name._asdict() | described | {"location": call.location, "has_graph": tensor.requires_grad})
        if (values := readable(tensor)) is not None:
            numbers.put((index, -1), rows_differ(values))
    emit(Site("layer_inputs", *rows, channel=Channel.OUTPUT), numbers)


@unobserved
def write_sequence_layer(call: ModuleCall, inputs: list[tuple[str, torch.Tensor]], batch_size: int | None) -> None:
    settings = attributes(call.module)
    sequence = next((tensor for path, tensor in inputs if path in ("0", "input", "query")), None)
    row = {
        "location": call.made_at or call.location,
        "recurrent": is_a(call.module, nn.RNNBase),
        "bidirectional": settings.get("bidirectional") is True,
        "batch_first": settings.get("batch_first") is True,
        "input_shape": None if sequence is None else shape_of(sequence),
        "batch_size": batch_size,
    }
    write_row("sequence_layers", call.columns() | row)


def write_dropout(frame: FrameType, caller: ModuleCall) -> None:
    settings = frame.f_locals
    rate = settings["p"]
    if settings["training"] is True and type(rate) is float and rate > 0 and not is_training(caller.module):
        row = {"role": "dropout", "operation": frame.f_code.co_name, "location": user_location(frame), "p": rate}
        write_row("operations", caller.name._asdict() | row)
