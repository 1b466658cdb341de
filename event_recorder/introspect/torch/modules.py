"""Walking a model's modules and parameters. Its own `modules`, `parameters` and `state_dict` may be the user's code."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.objects import attributes

_WRAPPER_FIELDS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_TORCH_FIELDS = frozenset(vars(nn.Module()))
_MAX_MODULES = 100_000
MAX_ITEMS = 64


class Part(NamedTuple):
    """A module within a model."""

    #: Empty for the model itself.
    name: str
    module: nn.Module
    #: torch knows of it: it does not sit in a plain list or dict.
    registered: bool = True


class Slot(NamedTuple):
    """Where a parameter sits."""

    model: str | None
    name: str
    tensor: torch.Tensor
    registered: bool = True
    training: bool | None = None


def _registry(module: nn.Module, name: str) -> list[tuple[str, Any]]:
    entries = attributes(module).get(name)
    return [] if not entries else [(key, value) for key, value in entries.items() if value is not None]


def is_training(module: nn.Module) -> bool:
    own = object.__getattribute__(module, "__dict__")
    if "training" in own:
        return bool(own["training"])
    return bool(getattr(module, "training", False))  # TorchScript keeps it natively, and drops it when frozen


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside those of DDP, FSDP, `torch.compile` and checkpointing."""
    for _ in range(len(_WRAPPER_FIELDS) + 1):
        children = _registry(module, "_modules")
        if not children:
            break
        is_parallel = is_one_of(module, nn.parallel.DistributedDataParallel, nn.DataParallel)
        fields = ("module",) if is_parallel else _WRAPPER_FIELDS
        inner = [child for name, child in children if name in fields]
        if not inner:
            break
        module = inner[0]
    return module


def first_items(container: Any) -> Iterable[tuple[object, object]]:
    return list(islice(container.items() if type(container) is dict else enumerate(container), MAX_ITEMS))


def _unregistered(module: nn.Module, kind: type) -> Iterator[tuple[str, Any]]:
    """What lies in a plain list or dict is part of the model, though torch does not know it."""
    for name, value in attributes(module).items():
        if name not in _TORCH_FIELDS and type(value) in (list, tuple, dict):
            for key, item in first_items(value):
                if is_a(item, kind) and type(key) in (int, str):
                    yield f"{name}.{key}", item


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def parts_of(model: nn.Module, *, unregistered: bool = False) -> list[Part]:
    """Each module once, in the order of `named_modules` and without the wrappers' names."""
    found: dict[tuple[int, bool], Part] = {}
    pending = [Part("", model)]
    while pending and len(found) < _MAX_MODULES:
        name, module, registered = pending.pop()
        module = unwrapped(module)
        if (id(module), registered) in found:
            continue
        found[id(module), registered] = Part(name, module, registered)
        inner = [Part(_joined(name, key), child, registered) for key, child in _registry(module, "_modules")]
        if unregistered:
            inner += [Part(_joined(name, key), child, False) for key, child in _unregistered(module, nn.Module)]
        pending += reversed(inner)
    return list(found.values())


def parameters_in(model: nn.Module) -> list[torch.Tensor]:
    found = {id(tensor): tensor for part in parts_of(model) for _, tensor in _registry(part.module, "_parameters")}
    return list(found.values())


def buffers_of(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module, _ in parts_of(model, unregistered=True):
        yield from ((_joined(prefix, name), tensor) for name, tensor in _registry(module, "_buffers"))


def slots_of(model_name: str, model: nn.Module) -> Iterator[Slot]:
    for prefix, module, registered in parts_of(model, unregistered=True):
        training = is_training(module)
        for name, tensor in _registry(module, "_parameters"):
            yield Slot(model_name, _joined(prefix, name), tensor, registered, training)
        for name, tensor in _unregistered(module, nn.Parameter):
            yield Slot(model_name, _joined(prefix, name), tensor, False, training)


def weights_of(
    model: nn.Module, prefix: str = "", ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """As `state_dict`, which would run the model's hooks and, when it is sharded, a collective."""
    transient = attributes(model).get("_non_persistent_buffers_set", ())
    for name, tensor in (*_registry(model, "_parameters"), *_registry(model, "_buffers")):
        if name not in transient:
            yield prefix + name, tensor
    for name, child in _registry(model, "_modules"):
        if id(child) not in ancestors:
            yield from weights_of(child, f"{prefix}{name}.", (*ancestors, id(model)))
