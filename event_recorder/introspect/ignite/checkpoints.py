"""Telling what a checkpoint holds, whether its parts are live objects or their `state_dict`s."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from ignite.engine.engine import Engine
from ignite.handlers.checkpoint import Checkpoint
from ignite.handlers.param_scheduler import BaseParamScheduler, ParamGroupScheduler
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.python.values import children, items_of
from event_recorder.introspect.torch.modules import unwrapped, weights_of
from event_recorder.introspect.torch.tensors import is_tensor, plain, unobserved
from event_recorder.schema import Row
from event_recorder.text import listing

#: The classes that play each role in training.
ROLES: dict[str, tuple[type, ...]] = {
    "model": (nn.Module,),
    "optimizer": (Optimizer,),
    "scheduler": (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau, BaseParamScheduler, ParamGroupScheduler),
    "scaler": (getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler),),  # the first is from torch 2.3
    "engine": (Engine,),
    "saver": (Checkpoint,),
}
#: Keys by which the `state_dict` of each role is known.
_STATE_KEYS = (
    ("optimizer", {"state", "param_groups"}),
    ("scheduler", {"last_epoch"}),
    ("scheduler", {"event_index"}),
    ("scheduler", {"_schedulers"}),
    ("scheduler", {"schedulers"}),
    ("scaler", {"scale", "growth_factor"}),
    ("engine", {"epoch_length", "iteration"}),
    ("engine", {"epoch_length", "epoch"}),
    ("saver", {"_saved"}),
)
_COUNTERS = frozenset({"epoch", "start_epoch", "iteration", "step", "global_step"})
_MAX_DEPTH = 3
_FEW_PARTS, _MAX_PARTS = 8, 32


class Part(NamedTuple):
    #: Keys joined by dots; empty if the part is the whole checkpoint.
    key: str
    #: One of `ROLES`, `counter` for a bare epoch or step number, or `other`.
    role: str
    value: Any


def role_of(value: object) -> str | None:
    for role, kinds in ROLES.items():
        if issubclass(type(value), kinds):
            return role
    if not is_a(value, dict):
        return None
    if _is_model_state(value):
        return "model"
    keys = {key for key in islice(dict.keys(value), 64) if type(key) is str}
    found = next((role for role, required in _STATE_KEYS if required <= keys), None)
    # A whole checkpoint may have a `last_epoch` or an `epoch_length` of its own, beside its weights.
    is_whole = found in ("scheduler", "engine") and any(map(_is_model_state, islice(dict.values(value), 64)))
    return None if is_whole else found


def _is_model_state(value: Any) -> bool:
    """A sample such as `{"image": ..., "label": ...}` is also a dict of tensors, and must not be taken for weights."""
    if not is_a(value, dict):
        return False
    if type(value) is OrderedDict and "_metadata" in attributes(value):
        return True
    first = list(islice(dict.items(value), 8))
    names = [key for key, item in first if type(key) is str and is_tensor(item)]
    has_layers = any(name.endswith((".weight", ".bias")) for name in names) or names == ["weight", "bias"]
    return has_layers and len(names) == len(first)


def parts_of_checkpoint(checkpoint: object) -> list[Part]:
    """Empty for a thing that holds no state of training, such as a sample or a list of predictions."""
    parts = list(islice(_parts("", checkpoint, _MAX_DEPTH), _MAX_PARTS))
    return parts if any(part.role in ROLES for part in parts) else []


def _parts(key: str, value: object, depth: int) -> Iterator[Part]:
    if (role := role_of(value)) is not None:
        yield Part(key, role, value)
        return
    items = children(value, _MAX_PARTS) if depth and _may_hold_state(value) else None
    inner = [part for name, item in items or () for part in _parts(f"{key}.{name}" if key else name, item, depth - 1)]
    if not key or any(part.role in ROLES for part in inner):
        yield from inner
    else:
        yield Part(key, "counter" if key.rpartition(".")[2] in _COUNTERS and type(value) is int else "other", value)


def _may_hold_state(value: object) -> bool:
    """A long list of numbers, or of lists of them, is data. A short one may be `(epoch, weights)`."""
    items = items_of(value)
    if items is None or len(items) <= _FEW_PARTS:
        return True
    return items_of(items[0]) is None and not is_one_of(items[0], int, float, str)


def named_weights(model: object) -> dict[str, torch.Tensor]:
    """The tensors of a module, or of a module's `state_dict`."""
    if is_a(model, nn.Module):
        return dict(weights_of(unwrapped(model)))
    if is_a(model, dict):
        return {key: value for key, value in dict.items(model) if type(key) is str and is_tensor(value)}
    return {}


@unobserved
def fit_of(model: nn.Module, state: object, missing: list[str], unexpected: list[str]) -> Row:
    """How a `state_dict` fitted the model that it was loaded into, as columns of `loads`."""
    own, given = dict(weights_of(model)), named_weights(state)
    own_shapes = Counter(_shape(own[key]) for key in missing if key in own)
    spare_shapes = Counter(_shape(given[key]) for key in unexpected if key in given)
    pairs = [(_address(own[key]), _address(tensor)) for key, tensor in given.items() if key in own]
    return {
        "matched": len(given.keys() - set(unexpected)),
        "missing": len(missing),
        "unexpected": len(unexpected),
        "missing_keys": listing(missing, 4),
        "unexpected_keys": listing(map(str, unexpected), 4),
        "renamed": sum(count for shape, count in (own_shapes & spare_shapes).items() if shape),
        "head_missing": 0 < 2 * len(missing) <= len(own) and set(list(own)[-len(missing) :]) == set(missing),
        "aliased": bool(pairs) and all(ours is not None and ours == theirs for ours, theirs in pairs),
    }


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    values = plain(tensor)
    return () if values is None else tuple(values.shape)


def _address(tensor: torch.Tensor) -> int | None:
    values = plain(tensor)
    return None if values is None else values.data_ptr()


def kept_by(saver: Checkpoint) -> list[tuple[Any, str]]:
    """The priority and the name of each file that a saver is keeping."""
    return list(attributes(saver).get("_saved", ()))
