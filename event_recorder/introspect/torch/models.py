"""Finding the user's models and optimizers, and the names of their parameters, with no hook on any of them."""

import functools
import gc
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import torch
from ignite.engine.engine import Engine
from torch import nn
from torch.optim import Optimizer

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.ignite.handlers import step_function, users_handler
from event_recorder.introspect.python.frames import is_users, user_variables
from event_recorder.introspect.python.objects import attributes, closure_of, subclasses
from event_recorder.introspect.torch.devices import accelerators_of
from event_recorder.introspect.torch.modules import (
    Slot,
    first_items,
    is_training,
    parameters_in,
    parts_of,
    slots_of,
    unwrapped,
)

_ENGINE_FIELDS = ("state", "logger", "_event_handlers", "_process_function", "_dataloader_iter", "_allowed_events")
_MAX_VISITS = 2000
_MAX_DEPTH = 6
#: Models are not looked for inside these. Subclasses of the containers may have methods of the user's.
_OPAQUE = (list, tuple, dict, type, types.ModuleType, Engine, torch.Tensor, torch.utils.data.DataLoader)


class Models:
    """The models and optimizers that an engine's step can reach, held weakly."""

    def __init__(self, step: object = None, engine: Engine | None = None) -> None:
        self._models: list[tuple[str, weakref.ref[nn.Module]]] = []
        found = []
        if engine is not None:
            found = list(reachable(step, engine, (nn.Module, Optimizer)))
        self._optimizers = [weakref.ref(thing) for _, thing in found if is_a(thing, Optimizer)]
        self._add([(name, thing) for name, thing in found if is_a(thing, nn.Module)])

    def __iter__(self) -> Iterator[tuple[str, nn.Module]]:
        return iter([(name, model) for name, reference in self._models if (model := reference()) is not None])

    def __len__(self) -> int:
        return len(self._models)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def training_flags(self) -> list[bool]:
        return [is_training(model) for _, reference in self._models if (model := reference()) is not None]

    def _add(self, modules: list[tuple[str, nn.Module]]) -> None:
        """Keep the outermost modules that have parameters."""
        known = [model for _, model in self]
        covered = {id(model) for model in known}
        for module in [*known, *(module for _, module in modules)]:
            covered.update(id(part.module) for part in parts_of(module)[1:])
        for name, module in modules:
            module = unwrapped(module)
            if id(module) not in covered and parameters_in(module):
                covered.add(id(module))
                namesakes = sum(other.partition("#")[0] == name for other, _ in self._models)
                if namesakes:
                    name += f"#{namesakes + 1}"
                self._models.append((name, weakref.ref(module)))

    def accelerators(self) -> list[torch.device]:
        """Those that hold the models. Without a model, torch's current GPU, if one is in use."""
        if not self._models and torch.cuda.is_initialized():
            return [torch.device("cuda", torch.cuda.current_device())]
        return accelerators_of([parameter for _, model in self for parameter in parameters_in(model)])

    def slots(self) -> dict[int, Slot]:
        """Every parameter of every model, by its id."""
        found: dict[int, Slot] = {}
        slots = [slot for name, model in self for slot in slots_of(name, model)]
        for slot in sorted(slots, key=lambda slot: not slot.registered):
            found.setdefault(id(slot.tensor), slot)
        return found

    def search_stack(self, missing: set[int]) -> None:
        """Add the models in the user's variables that hold the parameters with these ids."""
        self._add_holders([value for _, value in user_variables() if is_a(value, nn.Module)], missing)

    def search_heap(self, missing: set[int]) -> None:
        """The same, wherever they are."""
        modules = instances(nn.Module)
        inner = {id(child) for module in modules for child in attributes(module).get("_modules", {}).values()}
        self._add_holders([module for module in modules if id(module) not in inner], missing)

    def add(self, models: list[nn.Module]) -> None:
        """Add models that no variable leads to, under the names of their classes."""
        self._add([(type(unwrapped(model)).__name__, model) for model in models])

    def _add_holders(self, models: list[nn.Module], missing: set[int]) -> None:
        holders = [(model, missing.intersection(map(id, parameters_in(model)))) for model in models]
        for model, held in sorted(holders, key=lambda pair: -len(pair[1])):
            if held & missing:
                missing = missing - held
                self.add([model])


def models_of_handlers(engine: Engine, known: Models) -> Models:
    """The `known` models, and those that an engine's handlers use, themselves or by running another engine."""
    entries = [entry for entries in list(engine._event_handlers.values()) for entry in entries]
    handlers = [[users_handler(function), args, keywords] for function, args, keywords in entries]
    found = [pair for handler in handlers for pair in reachable(handler, engine, (nn.Module, Engine))]
    for other in {id(thing): thing for _, thing in found if is_a(thing, Engine) and thing is not engine}.values():
        found += reachable(step_function(other), other, (nn.Module,))
    models = Models()
    models._models = known._models.copy()
    models._add([(name, thing) for name, thing in found if is_a(thing, nn.Module)])
    return models


def instances(*bases: type) -> list[Any]:
    """Every live instance. This takes tens of milliseconds."""
    kinds = {id(kind) for base in bases for kind in subclasses(base)}
    things = gc.get_objects()
    found = list(compress(things, map(kinds.__contains__, map(id, map(type, things)))))
    things.clear()  # under a profiler it holds this frame's variables, and so itself and everything else
    return found


def reachable(step: object, engine: Engine, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """The instances of these classes that are nearest to a step function, each with the variable that holds it."""
    pending = deque([("model", step, 0), *((name, value, 1) for name, value in _added_to(engine))])
    pending += [
        (name, value, 2)
        for name, value in attributes(engine.state).items()
        if name not in ("batch", "output", "dataloader")
    ]
    seen = set()
    for _ in range(_MAX_VISITS):
        if not pending:
            return
        name, thing, depth = pending.popleft()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if is_one_of(thing, *kinds):
            yield name, thing
        elif depth < _MAX_DEPTH:
            pending += [(key, value, depth + 1) for key, value in _neighbours(name, thing)]


def _added_to(engine: Engine) -> list[tuple[str, Any]]:
    """The attributes that a subclass or the user has given an engine."""
    return [(name, value) for name, value in attributes(engine).items() if name not in _ENGINE_FIELDS]


def _neighbours(name: str, thing: Any) -> Iterable[tuple[str, Any]]:
    kind = type(thing)
    if kind is types.FunctionType:
        code = thing.__code__
        used = _global_names(code) if is_users(code.co_filename) else ()
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(thing.__defaults__ or ()), strict=False)
        return [
            *closure_of(thing).items(),
            *((n, thing.__globals__[n]) for n in used if n in thing.__globals__),
            *defaults,
        ]
    if kind is types.MethodType:
        owner = thing.__self__
        return [*(_added_to(owner) if is_a(owner, Engine) else [(name, owner)]), (name, thing.__func__)]
    if issubclass(kind, functools.partial):
        return [(name, thing.func), *((name, arg) for arg in thing.args), *thing.keywords.items()]
    if kind is dict:
        return [(key if type(key) is str else name, item) for key, item in first_items(thing)]
    if kind is list or kind is tuple:
        return [(name, item) for _, item in first_items(thing)]
    if issubclass(kind, _OPAQUE):
        return ()
    found = [(str(key), value) for key, value in first_items(attributes(thing))]
    if call := vars(kind).get("__call__"):
        found.append((name, call))
    return found


def _global_names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _global_names(const)]
    return [*code.co_names, *inner]
