"""Calls of torch's losses, as their frames show them."""

import inspect
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

import torch
from torch.nn import functional

from event_recorder.introspect.torch.layers import tensors_in
from event_recorder.introspect.torch.tensors import is_tensor, on_host, plain, shape_of, unobserved

T = TypeVar("T")

_NAMES = [name for name in vars(functional) if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"]
_FUNCTIONS = [inspect.unwrap(getattr(functional, name)) for name in _NAMES if not name.startswith("_")]
#: The ids of their code objects. Each loss module calls one of them.
LOSS_CALLS = frozenset(id(function.__code__) for function in _FUNCTIONS if inspect.isfunction(function))
_CLASS_AXES = {"cross_entropy": 1, "nll_loss": 1, "kl_div": -1, "ctc_loss": -1}
#: Comparing values with the batch's is bounded by this.
_MAX_COMPARED = 1 << 22


@dataclass(frozen=True)
class LossCall:
    function: str
    input: torch.Tensor
    #: None for a loss without targets, such as the triplet loss.
    target: torch.Tensor | None
    reduction: str | None
    ignore_index: int | None
    log_target: bool | None
    weighted: bool
    #: That of the predictions, which `linear_cross_entropy` makes itself from its input.
    shape: tuple[int, ...]

    @property
    def class_axis(self) -> int | None:
        """The axis along which the loss expects a distribution, if it does."""
        axis = _CLASS_AXES.get(self.function)
        return None if axis is None or not self.input.ndim else axis % self.input.ndim


@unobserved
def called_loss(frame: FrameType) -> LossCall | None:
    code = frame.f_code
    variables = frame.f_locals
    predictions = variables.get(code.co_varnames[0])
    target = variables.get("target", variables.get("targets"))
    if not is_tensor(predictions):
        return None

    shape = shape_of(predictions)
    if is_tensor(head := variables.get("linear_weight")):
        shape = shape[:-1] + shape_of(head)[:-1]

    def setting(name: str, kind: type[T]) -> T | None:
        return variables[name] if type(variables.get(name)) is kind else None

    return LossCall(
        code.co_name,
        predictions,
        target if is_tensor(target) else None,
        setting("reduction", str),
        setting("ignore_index", int),
        setting("log_target", bool),
        variables.get("weight") is not None,
        shape,
    )


@unobserved
def path_in(batch: object, tensor: torch.Tensor) -> str | None:
    """The leaf of the batch with this tensor's values. On a device, where comparing would wait, with its memory."""
    values = plain(tensor)
    if values is None:
        return None
    for path, leaf in tensors_in(batch):
        other = plain(leaf)
        if other is None or other.numel() != values.numel():
            continue
        if other.device == values.device and other.data_ptr() == values.data_ptr():
            return path
        comparable = on_host(other) and on_host(values) and values.numel() <= _MAX_COMPARED
        if comparable and torch.equal(_as_numbers(other), _as_numbers(values)):
            return path
    return None


def _as_numbers(values: torch.Tensor) -> torch.Tensor:
    """torch compares the rarer dtypes with no other."""
    return values.reshape(-1).real.double()
