"""The `failed_layers` table, and the row in `losses` of a loss that raised. Both come from the traceback."""

import torch

from event_recorder.introspect.torch.layers import (
    MODULE_CALL,
    called_module,
    described,
    frames_of,
    layer_names,
    location_of,
    name_of,
)
from event_recorder.introspect.torch.losses import LOSS_CALLS, called_loss
from event_recorder.introspect.torch.modules import unwrapped
from event_recorder.introspect.torch.tensors import on_host, unobserved
from event_recorder.probes.model.losses import write_loss
from event_recorder.probes.run import Run
from event_recorder.runtime.rows import write_row


def write_failure(run: Run, batch: object, error: BaseException) -> None:
    frames = [frame for frame in frames_of(error.__traceback__) if frame.f_lineno is not None]
    module_calls = [frame for frame in frames if frame.f_code is MODULE_CALL and "self" in frame.f_locals]
    if module_calls:
        module, inputs = called_module(module_calls[-1])
        row = {
            **name_of(module, layer_names(run.models))._asdict(),
            "type": type(unwrapped(module)).__name__,
            "location": location_of(frames[-1]),
            "inputs": described(tensor for _, tensor in inputs[:4]),
        }
        write_row("failed_layers", row)
    frame = next((frame for frame in frames if id(frame.f_code) in LOSS_CALLS), None)
    if frame is not None and (call := called_loss(frame)) and _are_on_host(call.input, call.target):
        write_loss(call, location_of(frame), batch, raised=True)


@unobserved
def _are_on_host(*tensors: torch.Tensor | None) -> bool:
    """After a device-side assert, every operation on the device raises."""
    return all(tensor is None or on_host(tensor) for tensor in tensors)
