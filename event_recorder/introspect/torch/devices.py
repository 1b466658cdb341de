"""Asking accelerators. Each question names its device: torch's default is the current one, often not the model's."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from event_recorder.introspect.torch.tensors import LAZY_DEVICES, unobserved

#: Made once, as the user's function modes see each call of `torch.device`.
CPU = unobserved(torch.device)("cpu")


class Memory(NamedTuple):
    #: Bytes held by tensors.
    held: int
    #: None where the device does not tell.
    peak: int | None


@unobserved
def accelerators_of(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The devices other than the CPU that hold these tensors, such as a model's parameters."""
    devices = dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu)
    return [device for device in devices if device.type != "meta"]


def backend_of(device: torch.device) -> Any:
    """`torch.cuda` or its like. None for a lazy device, which any question may force to execute."""
    return None if device.type in LAZY_DEVICES else vars(torch).get(device.type)


def has_started_cuda() -> bool:
    return bool(torch.cuda.is_initialized())


def timing_events(devices: Iterable[torch.device]) -> Callable[[], Any] | None:
    """A function that records a timing event in the first CUDA device's current stream. None without one."""
    device = next((device for device in devices if device.type == "cuda"), None)
    if device is None:
        return None
    return lambda: torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def free_bytes(device: torch.device) -> int | None:
    """What a new tensor could take: free on the device, or cached by torch. None unless it is a CUDA device."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def memory_of(devices: Iterable[torch.device]) -> Memory | None:
    """The total over these devices, without a wait. None if none of them tells."""
    found = [memory for device in devices if (memory := _memory_of(device)) is not None]
    if not found:
        return None
    peaks = [memory.peak for memory in found if memory.peak is not None]
    return Memory(sum(memory.held for memory in found), sum(peaks) if peaks else None)


def _memory_of(device: torch.device) -> Memory | None:
    backend = backend_of(device)
    if hasattr(backend, "max_memory_allocated"):
        return Memory(backend.memory_allocated(device), backend.max_memory_allocated(device))
    if hasattr(backend, "current_allocated_memory"):  # MPS
        return Memory(backend.current_allocated_memory(), None)
    return None


@unobserved
def rng_state_of(device: torch.device) -> bytes | None:
    """The state of the device's default generator. None if it does not tell."""
    backend = backend_of(device)
    if device.type == "cpu":
        state = torch.get_rng_state()
    elif hasattr(backend, "get_rng_state"):
        state = backend.get_rng_state() if device.type == "mps" else backend.get_rng_state(device)
    else:
        return None
    return state.numpy().tobytes()
