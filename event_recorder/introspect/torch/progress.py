"""How optimizers and schedulers are set up, and how far they have come."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from event_recorder.identity import is_a
from event_recorder.introspect.ignite.checkpoints import role_of
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.python.values import state_summary
from event_recorder.introspect.torch.optimizers import groups_of
from event_recorder.introspect.torch.tensors import host_number, is_tensor

_MAX_GROUPS = 16
_MAX_NESTING = 3
#: What a scheduler changes as it goes, or copies from its optimizer.
_NOT_SETTINGS = frozenset(
    {
        *("optimizer", "base_lrs", "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
        *("event_index", "cycle", "verbose"),
    }
)


def optimizer_settings(optimizer: object) -> dict[str, str]:
    """By name. With several groups, each name has its group's index in front."""
    groups = groups_of(optimizer)
    found = {}
    for index, group in enumerate(groups[:_MAX_GROUPS]):
        prefix = f"group{index}." if len(groups) > 1 else ""
        found[f"{prefix}parameters"] = str(len(group["params"]))
        for name, value in group.items():
            if type(name) is str and name not in ("params", "param_names"):
                found[prefix + name] = state_summary(name, value)
    return found


def scheduler_settings(scheduler: object, depth: int = _MAX_NESTING) -> dict[str, str]:
    """By name, with those of the schedulers that it is made of."""
    found = {"class": type(scheduler).__name__}
    for name, value in attributes(scheduler).items():
        if not name.startswith("_") and name not in _NOT_SETTINGS and not _schedulers_in(value):
            found[name] = state_summary(name, list(value) if name == "milestones" and is_a(value, dict) else value)
    for index, part in enumerate(_parts(scheduler) if depth else ()):
        found |= {f"part{index}.{name}": value for name, value in scheduler_settings(part, depth - 1).items()}
    return found


def _schedulers_in(value: Any) -> list[object]:
    items = value[:_MAX_GROUPS] if type(value) in (list, tuple) else [value]
    return [item for item in items if not is_a(item, dict) and role_of(item) == "scheduler"]


def _parts(scheduler: object) -> list[object]:
    return [part for value in attributes(scheduler).values() for part in _schedulers_in(value)]


def scheduler_calls(scheduler: object, depth: int = _MAX_NESTING) -> int | None:
    """The number of calls that a scheduler has counted. One that is made of others may leave the counting to them."""
    own = attributes(scheduler)
    counts = [own.get("last_epoch"), own.get("event_index")]
    # Ignite's wrapper moves torch's scheduler on by one before the first call.
    if depth and "lr_scheduler" not in own:
        counts += [scheduler_calls(part, depth - 1) for part in _parts(scheduler)]
    numbers = [host_number(count) for count in counts]
    return max((int(number) for number in numbers if number is not None and abs(number) < 2**62), default=None)


def scheduled_rate(scheduler: object) -> float | None:
    """The rate that one of torch's schedulers last set for the first group."""
    rates = attributes(scheduler).get("_last_lr")
    return host_number(rates[0]) if type(rates) is list and rates else None


def current_rate(optimizer: object) -> float | None:
    return next((host_number(group.get("lr")) for group in groups_of(optimizer)), None)


def history_of(optimizer: object, parameters: int = 2) -> list[torch.Tensor]:
    """The momenta and the like that an optimizer keeps for its first few parameters."""
    return [value for state in _states(optimizer, parameters) for value in state.values() if is_tensor(value)]


def optimizer_steps(optimizer: object) -> int:
    """The steps that its history covers: 0 if it has none, and 1 if it has one but does not count them."""
    steps = next((host_number(state.get("step")) for state in _states(optimizer, 1)), None)
    return int(steps) if steps is not None and abs(steps) < 2**62 else int(bool(history_of(optimizer, 1)))


def _states(optimizer: object, limit: int) -> Iterator[dict[str, Any]]:
    states = attributes(optimizer).get("state")
    if not is_a(states, dict):
        return iter(())
    own = (dict.get(states, parameter) for group in groups_of(optimizer) for parameter in group["params"])
    return islice((state for state in own if type(state) is dict and state), limit)


def outermost(schedulers: list[object]) -> list[object]:
    """Those that are not part of another one of them."""
    inner: list[object] = []
    parts = schedulers
    for _ in range(_MAX_NESTING):
        parts = [part for scheduler in parts for part in _parts(scheduler)]
        inner += parts
    return [scheduler for scheduler in schedulers if not any(scheduler is part for part in inner)]
