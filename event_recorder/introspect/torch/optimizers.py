"""Reading optimizers and schedulers, through whatever wraps them."""

import sys
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from event_recorder.identity import is_a
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.tensors import gradient_of, local_part

Group = dict[str, Any]
GradientMark = tuple[int, int] | None
_MAX_WRAPPERS = 4
_STEP_FILE = Optimizer.profile_hook_step.__code__.co_filename


def groups_of(optimizer: object) -> list[Group]:
    """Empty for a wrapper that has none of its own."""
    groups = attributes(optimizer).get("param_groups")
    return groups if type(groups) is list else []


def innermost(optimizer: object) -> object:
    """The optimizer that does the work for a wrapper, such as accelerate's, that borrows or shares its groups."""
    for _ in range(_MAX_WRAPPERS):
        if type(optimizer).__module__.startswith("torch.optim."):  # asked in every step, and these wrap nothing
            break
        own = groups_of(optimizer)
        held = [value for value in attributes(optimizer).values() if is_a(value, Optimizer)]
        inner = [other for other in held if other is not optimizer and (not own or groups_of(other) is own)]
        if len(inner) != 1:
            break
        optimizer = inner[0]
    return optimizer


def parameters_of(optimizer: object) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def steps_under_way() -> int:
    """How many calls of an optimizer's `step` this thread is in. Hooks cannot tell: one that raises skips its last."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_filename == _STEP_FILE and code.co_name.endswith("wrapper"):
            count += 1
        frame = frame.f_back
    return count


def gradient_mark(parameter: torch.Tensor) -> GradientMark:
    """Differs after the gradient has been replaced or written to."""
    if (whole := gradient_of(parameter)) is None:
        return None
    gradient = local_part(whole)
    return id(gradient), 0 if gradient.is_inference() else gradient._version
