"""One inspected step: follows its calls, and hands each to the table that it belongs in."""

import inspect
from functools import cached_property
from types import CodeType, FrameType

import torch
from torch import nn

from event_recorder.identity import ByIdentity, is_a, is_one_of
from event_recorder.introspect.python.frames import is_users, line_of, user_location
from event_recorder.introspect.python.objects import field
from event_recorder.introspect.python.tracing import Tracer
from event_recorder.introspect.torch import layers
from event_recorder.introspect.torch.layers import DROPOUT_CALLS, MODULE_CALL, tensors_in
from event_recorder.introspect.torch.losses import LOSS_CALLS, called_loss
from event_recorder.introspect.torch.modules import parameters_in
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.probes.emit import can_measure
from event_recorder.probes.model import outputs
from event_recorder.probes.model.losses import write_loss
from event_recorder.probes.model.outputs import MAX_CALLS, LayerRows, ModuleCall
from event_recorder.probes.model.places import Place, Timeline
from event_recorder.probes.model.watches import ForwardWatch
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.stats.layers import readable

_FUNCTIONS = LOSS_CALLS | DROPOUT_CALLS | {id(MODULE_CALL)}
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ACTIVATIONS = (nn.Softmax, nn.LogSoftmax, nn.Softmax2d, nn.Sigmoid)
_MAX_LOSSES = 32
#: So many of the models' inputs, of up to so many values, are copied to be compared with the targets.
_MAX_COPIES, _MAX_COPIED = 6, 1 << 20
_made_at: ByIdentity[tuple[str | None]] = ByIdentity()


def _has_lines(code: CodeType) -> bool:
    # The methods of dataclasses and named tuples have no file, like a program that is given to `python -c`.
    is_generated = code.co_filename == "<string>" and code.co_name.startswith(("__", "<lambda>"))
    return is_users(code.co_filename) and not is_generated and not code.co_flags & _SUSPENDING


class Inspection:
    def __init__(self, run: Run, batch: object, *, thorough: bool, model_inputs: list[torch.Tensor]) -> None:
        """A `thorough` one looks for NaN after every line, and may wait for a device. It adds to `model_inputs`."""
        self._batch = batch
        self._run = run
        self._names = layers.layer_names(run.models)
        self._model_inputs = model_inputs
        self._modules: list[ModuleCall] = []
        #: The user's frames, and the line that each is at. The first line is the one that led to the step.
        self._frames: list[FrameType] = []
        self._lines = [user_location()]
        self._losses = 0
        self._loss_frame_id: int | None = None
        self._dropouts: set[object] = set()
        self.rows = LayerRows()
        self.timeline = Timeline()
        self.watch = ForwardWatch(batch) if thorough else None
        self.tracer = Tracer(self, _FUNCTIONS, _has_lines)
        self._note_place()

    @cached_property
    def batch_size(self) -> int | None:
        state, iteration = self._run.engine.state, self._run.iteration
        length = field(state, "epoch_length")
        is_last = type(length) is not int or type(iteration) is not int or iteration % max(length, 1) == 0
        return layers.batch_size_of(self._batch, field(state, "dataloader"), is_last=is_last)

    @property
    def _place(self) -> Place:
        if not self._modules:
            return Place(location=self._lines[-1])
        call = self._modules[-1]
        return Place(*call.name, self._lines[-1], call.made_at)

    def _note_place(self) -> None:
        self.timeline.move_to(self._place)

    def _can_look(self) -> bool:
        """Under `torch.jit.trace`, as under a CUDA graph's capture, our operations would join the user's."""
        return torch._C._get_tracing_state() is None and can_measure()

    @contained
    def entered(self, frame: FrameType) -> None:
        code = frame.f_code
        if self._frames and not self.tracer.reports_lines:
            self._lines[-1] = line_of(self._frames[-1])
        if id(code) not in _FUNCTIONS:
            if self.watch is not None and self._can_look():
                self.watch.check_variables(frame, self._place)
            self._frames.append(frame)
            self._lines.append(line_of(frame))
        elif not self._can_look():
            return
        elif code is MODULE_CALL:
            self._enter_module(frame)
        elif id(code) in LOSS_CALLS:
            self._enter_loss(frame)
        elif self._modules and (self._modules[-1].name, self._lines[-1]) not in self._dropouts:
            self._dropouts.add((self._modules[-1].name, self._lines[-1]))
            outputs.write_dropout(frame, self._modules[-1])
        self._note_place()

    @contained
    def at_line(self, frame: FrameType) -> None:
        if self._frames and self._frames[-1] is frame:
            if self.watch is not None and self._can_look():
                self.watch.check_variables(frame, self._place)
            self._lines[-1] = line_of(frame)
            self._note_place()

    @contained
    def returned(self, frame: FrameType, result: object) -> None:
        if self._frames and self._frames[-1] is frame:
            if self.watch is not None and self._can_look():
                self.watch.check_result(result, self._place, None)
            del self._frames[-1], self._lines[-1]
        elif self._modules and self._modules[-1].frame_id == id(frame):
            self._leave_module(self._modules[-1], result)
        elif self._loss_frame_id == id(frame):
            self._loss_frame_id = None
            if self.watch is not None and self._can_look():
                self.watch.check_result(result, self._place, frame.f_code.co_name)
        self._note_place()

    def _enter_module(self, frame: FrameType) -> None:
        module, inputs = layers.called_module(frame)
        self._check_arguments([tensor for _, tensor in inputs[:1]])
        is_outermost = all(outer.name.model is None for outer in self._modules)
        is_model = is_outermost and bool(parameters_in(module))
        name = layers.name_of(module, self._names)
        if is_model and name.model is None:  # the step function does not refer to it, so it goes by its class
            self._names = layers.layer_names([(name.layer, module)]) | self._names
            name = layers.name_of(module, self._names)
        call = ModuleCall(id(frame), module, name, self._lines[-1], self.rows.count_call(module))
        self.rows.begin(call, len(self._modules), inputs[0][1] if inputs else None)
        self._modules.append(call)
        if layers.is_sequence_layer(module) or is_one_of(module, *_ACTIVATIONS):
            call.made_at = self._where_made(call, frame)
        if is_a(module, torch.jit.ScriptModule):
            self.tracer.gaps.add("those inside a TorchScript module cannot be seen")
        if call.number > MAX_CALLS:
            return
        if layers.is_sequence_layer(module):
            outputs.write_sequence_layer(call, inputs, self.batch_size)
        if is_model and inputs:
            outputs.write_model_inputs(call, inputs)
            self._copy_inputs([tensor for _, tensor in inputs], floating=True)
        if is_a(module, nn.Embedding):  # a model may be given its labels too, so tokens are taken here
            self._copy_inputs([tensor for _, tensor in inputs], floating=False)

    def _check_arguments(self, arguments: object) -> None:
        """What the calling line has computed on the way was in no variable, and is no fault of the callee."""
        if self.watch is not None:
            self.watch.check_result(arguments, self._place, None)

    def _where_made(self, call: ModuleCall, frame: FrameType) -> str | None:
        known = _made_at.get(call.module)
        if known is None:
            chain = [(outer.module, outer.name) for outer in self._modules]
            known = _made_at.put(call.module, (layers.made_at(chain, frame),))
        return known[0]

    @unobserved
    def _copy_inputs(self, tensors: list[torch.Tensor], *, floating: bool) -> None:
        for values in (readable(tensor) for tensor in tensors if not tensor.requires_grad):
            if values is None or len(self._model_inputs) == _MAX_COPIES or values.numel() > _MAX_COPIED:
                continue
            if values.ndim in (2, 3) and values.is_floating_point() == floating:
                self._model_inputs.append(values.clone())

    def _leave_module(self, call: ModuleCall, result: object) -> None:
        place = self._place
        self._modules.pop()
        if call.row is not None:
            self.rows.end(call, next((tensor for _, tensor in tensors_in(result)), None))
        if self.watch is not None:
            self.watch.check_result(result, place, call.columns()["type"])

    def _enter_loss(self, frame: FrameType) -> None:
        if self._loss_frame_id is not None:  # one loss may call another, and for a subclass torch calls it again
            return
        self._loss_frame_id = id(frame)
        if self._losses < _MAX_LOSSES and (call := called_loss(frame)) is not None:
            self._losses += 1
            self._check_arguments([call.input, call.target])
            write_loss(call, self._lines[-1], self._batch, self.timeline, self._model_inputs)
