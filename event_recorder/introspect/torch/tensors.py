"""Getting at the values of tensors and arrays of every kind."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from event_recorder.interrupts import raise_if_interruption, tolerating
from event_recorder.introspect.python.objects import attributes, field

Array: TypeAlias = "Tensor | np.ndarray[Any, Any]"
P = ParamSpec("P")
T = TypeVar("T")

#: Tensors of these device types are read at once. Tests empty this set to send CPU tensors the accelerator's way.
HOST_DEVICES = {"cpu"}
#: These trace operations and run them later. Ours would change the user's graph, and a read would force it to run.
LAZY_DEVICES = ("xla", "lazy")
#: The others are raw bits or packed values, which torch cannot convert, or `complex32`, on which it warns.
NUMERIC_DTYPES = frozenset(
    {
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    }
)
_NEGATABLE = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int8", "int16", "int32", "int64")


def on_host(tensor: Tensor) -> bool:
    return "cpu" in HOST_DEVICES and tensor.is_cpu


def on_lazy_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type in LAZY_DEVICES


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return issubclass(type(value), Tensor)


def is_array(value: object) -> TypeGuard[Array]:
    return issubclass(type(value), (Tensor, np.ndarray))


def unobserved(function: Callable[P, T]) -> Callable[P, T]:
    """Hide a function's tensor operations from the user's subclasses, modes and function transforms.

    These guards are native, so no interruption can leave one switched on.
    """

    @functools.wraps(function)
    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        native = torch._C
        with native.DisableTorchFunction():
            if not native._len_torch_dispatch_stack() and native._functorch.peek_interpreter_stack() is None:
                return function(*args, **kwargs)
            with native._DisableTorchDispatch(), native._DisableFuncTorch():
                return function(*args, **kwargs)

    return hidden


def is_sharded(tensor: Tensor) -> bool:
    if type(tensor) is torch.nn.Parameter:  # no DTensor, and asked of every parameter at each look
        return attributes(tensor).get("_fsdp_flattened") is True
    spec = field(tensor, "_spec")
    placements = spec.placements if type(spec).__name__ == "DTensorSpec" else ()
    return any(not placement.is_replicate() for placement in placements) or field(tensor, "_fsdp_flattened") is True


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, whose own operations could start a collective."""
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return tensor
    local = field(tensor, "_local_tensor")
    return local if is_tensor(local) else tensor


def plain(tensor: Tensor) -> Tensor | None:
    """The values that this process holds, as an ordinary dense tensor; None if there are none to read."""
    tensor = local_part(tensor)
    kind = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter:
        is_lazy = issubclass(kind, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]
        if is_lazy or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn or on_lazy_device(tensor):
        return None
    if tensor._is_zerotensor():  # autograd's zeros, which have no memory
        tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if is_wrapper(tensor) or name_of_dtype(tensor.dtype) not in NUMERIC_DTYPES:
        return None
    if tensor.is_neg() and name_of_dtype(tensor.dtype) not in _NEGATABLE:
        return None
    values: Tensor = Tensor.detach(tensor)
    if values.layout is not torch.strided:
        return (values.coalesce() if values.is_sparse else values).values()
    return values if has_memory(values) else None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a transform such as `vmap` or `functionalize` holds its values, or nothing does."""
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    return bool(is_transformed or tensor._is_zerotensor())


def gradient_of(tensor: Tensor) -> Tensor | None:
    """Asking one that is no leaf, such as a fast weight, would give a warning."""
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage holds all its values. FSDP and offloading shrink it, and a read then segfaults."""
    count = tensor.numel()
    if not count:
        return True
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    with tolerating(RuntimeError):  # it has no storage at all
        return (int(tensor.storage_offset()) + count) * tensor.element_size() <= tensor.untyped_storage().nbytes()
    return False


def dtype_name(array: Any) -> str:
    return name_of_dtype(array.dtype if is_tensor(array) else np.asarray(array).dtype)


@functools.lru_cache(maxsize=64)  # NumPy takes microseconds over it
def name_of_dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(array: Any) -> tuple[int, ...]:
    if not is_tensor(array):
        return tuple(np.asarray(array).shape)
    sizes = (Tensor.size(array, 0), -1) if array.is_nested else Tensor.size(array)
    return tuple(map(known_size, sizes))


def known_size(size: object) -> int:
    """-1 for a symbolic size. Asking for its value would fix it in the graph that is being traced."""
    return size if type(size) is int else -1


def host_number(value: Any) -> float | None:
    """The value of a number, or of a one-element array that can be read without waiting for a device."""
    kind = type(value)
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, int):
        return int.__float__(value) if int.bit_length(value) < 1023 else None
    if is_tensor(value):
        return _tensor_number(value)
    if issubclass(kind, (np.ndarray, np.generic)):
        array = np.asarray(value)
        return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None
    return None


@unobserved
def _tensor_number(tensor: Tensor) -> float | None:
    if type(tensor) is Tensor and on_host(tensor) and tensor.is_floating_point():
        try:  # a loss: the commonest case, at its cheapest
            if (
                not tensor.dim()
                and not tensor.storage_offset()
                and tensor.untyped_storage().nbytes()
                and tensor.data_ptr()
            ):
                return tensor.item()
        except RuntimeError as error:  # it has no storage of its own
            raise_if_interruption(error)
    values = _device_scalar(tensor)
    return float(values.item()) if values is not None and on_host(values) else None


def scalar(value: object) -> float | Tensor | None:
    """As `host_number`, but one that lies on a device comes as a tensor."""
    number = host_number(value)
    return _device_scalar(value) if number is None and is_tensor(value) else number


@unobserved
def _device_scalar(tensor: Tensor) -> Tensor | None:
    values = plain(tensor) if set(shape_of(tensor)) <= {1} else None
    return None if values is None or values.numel() != 1 or values.is_complex() else values.reshape(())


@unobserved
def fetched_number(value: object) -> float | None:
    """As `host_number`, also from a device. Only for where the user's code has just waited for that device itself."""
    number = scalar(value)
    return None if number is None else float(number)
