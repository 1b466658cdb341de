"""What a traceback shows: the layer that raised, and the row in `losses` of a loss that did."""

import torch

from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.torch.layers import (
    MODULE_CALL,
    called_module,
    described,
    frames_of,
    layer_names,
    name_of,
)
from event_recorder.introspect.torch.losses import LOSS_CALLS, called_loss
from event_recorder.introspect.torch.modules import unwrapped
from event_recorder.introspect.torch.tensors import on_host, unobserved
from event_recorder.probes.model.losses import write_loss
from event_recorder.probes.run import current_run
from event_recorder.runtime.faults import contained
from event_recorder.schema import Row


@contained
def failed_layer(error: BaseException) -> Row:
    """The columns of `errors` for the innermost module that was running, if one was."""
    run = current_run()
    calls = [frame for frame in frames_of(error) if frame.f_code is MODULE_CALL and "self" in frame.f_locals]
    if run is None or not calls or not isinstance(error, Exception):
        return {}
    module, inputs = called_module(calls[-1])
    name = ".".join(filter(None, name_of(module, layer_names(run.models))))
    kind = type(unwrapped(module)).__name__
    return {
        "layer": name if name == kind else f"{name} ({kind})",
        "layer_inputs": described(tensor for _, tensor in inputs[:4]),
    }


def write_failed_loss(batch: object, error: BaseException) -> None:
    frame = next((frame for frame in frames_of(error) if id(frame.f_code) in LOSS_CALLS), None)
    if frame is not None and (call := called_loss(frame)) and _are_on_host(call.input, call.target):
        write_loss(call, user_location(frame), batch, raised=True)


@unobserved
def _are_on_host(*tensors: torch.Tensor | None) -> bool:
    """After a device-side assert, every operation on the device raises."""
    return all(tensor is None or on_host(tensor) for tensor in tensors)
