"""Reading optimizers and schedulers, through whatever wraps them."""

import sys
from typing import Any

import torch
from torch.optim import Optimizer

from event_recorder.identity import is_a
from event_recorder.introspect.python.frames import stack_from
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


def innermost(optimizer: object) -> Any:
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
    codes = (frame.f_code for frame in stack_from(sys._getframe(1)))
    return sum(code.co_filename == _STEP_FILE and code.co_name.endswith("wrapper") for code in codes)


def gradient_mark(parameter: torch.Tensor) -> GradientMark:
    """Differs after the gradient has been replaced or written to."""
    if (whole := gradient_of(parameter)) is None:
        return None
    gradient = local_part(whole)
    return id(gradient), 0 if gradient.is_inference() else gradient._version
