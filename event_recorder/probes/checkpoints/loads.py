"""The `loads` table: `load_state_dict` of models, optimizers, schedulers, scalers, engines and savers."""

import threading
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from ignite.engine.engine import Engine
from torch import nn
from torch.optim import Optimizer

from event_recorder.identity import ByIdentity, engine_ids, is_a, model_ids, optimizer_ids
from event_recorder.introspect.ignite.checkpoints import ROLES, fit_of, named_weights, role_of
from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.python.objects import subclasses
from event_recorder.introspect.torch.compiler import uncompiled
from event_recorder.introspect.torch.modules import parts_of, unwrapped, weights_of
from event_recorder.introspect.torch.optimizers import innermost
from event_recorder.introspect.torch.progress import optimizer_steps
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.probes.checkpoints.files import reads
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row
from event_recorder.runtime.schedule import is_milestone
from event_recorder.schema import Row
from event_recorder.stats.weights import weights_fingerprint


@dataclass
class _Loads:
    count: int = 0
    #: The number of the last file that had been read when one of them got a row.
    read: int = 0


class _Thread(threading.local):
    #: Inside a load, which may call those of its base class and of its parts.
    busy = False


_thread = _Thread()
_loads: ByIdentity[_Loads] = ByIdentity()
#: Of each model, when a run last used it.
_versions: ByIdentity[int] = ByIdentity()


def install(patches: Patches) -> None:
    for role, bases in ROLES.items():
        overriding = set(bases)
        if role == "scheduler":
            overriding = overriding.union(*map(subclasses, bases))
        for kind in overriding:
            if "load_state_dict" in vars(kind) and kind.__module__.startswith(("torch.", "ignite.")):
                patches.wrap(kind, "load_state_dict", _load_state_dict)


def was_loaded(thing: object) -> bool:
    """Whether its `load_state_dict` was called, or for a model that of a part of it."""
    if is_a(thing, nn.Module):
        return any(_loads.get(part.module) is not None for part in parts_of(thing))
    return _loads.get(thing) is not None


def note_use(model: nn.Module) -> None:
    """Some loaders fill a model's own tensors and then hand them to `load_state_dict`. Versions tell of that."""
    _versions.put(model, _version_of(model))


@unobserved
def _version_of(model: nn.Module) -> int:
    return sum(tensor._version for _, tensor in islice(weights_of(model), 4) if not tensor.is_inference())


def _load_state_dict(original: Original, target: object, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    was_busy = _thread.busy
    is_assigned = kwargs.get("assign") or any(args[2:])  # the model then takes the given tensors for its own
    is_untouched = not is_assigned and _is_untouched(target)
    try:
        _thread.busy = True
        result = original(target, *args, **kwargs)
    finally:
        _thread.busy = was_busy
    if not was_busy:
        _note_load(target, next(iter(args), kwargs.get("state_dict")), result, bool(is_untouched))
    return result


@uncompiled
@contained
def _is_untouched(target: object) -> bool:
    return is_a(target, nn.Module) and _versions.get(unwrapped(target)) in (None, _version_of(unwrapped(target)))


@uncompiled
@contained
def _note_load(target: object, state: object, result: object, is_untouched: bool) -> None:
    loads = _loads.setdefault(target, _Loads)
    loads.count += 1
    last_read = max((read.number for read in list(reads)), default=0)
    is_routine = local.lane.scope.engine is not None and last_read == loads.read
    if is_routine and not is_milestone(loads.count, 4):  # a target network is loaded in every step
        return
    loads.read = last_read
    role = role_of(target)
    row: Row = {"role": role, "target": type(target).__name__, "location": user_location()}
    if is_a(target, nn.Module):
        row |= _model_columns(target, state, result, is_untouched)
        for part in parts_of(target):
            _loads.setdefault(part.module, _Loads)
        sources = (read for read in reversed(reads) if row["weights"] in read.weights)
    else:
        row |= _progress_columns(target)
        sources = (read for read in reversed(reads) if role in read.roles)
    row["file"] = next((read.file for read in sources), None)
    active.when_writing(partial(write_row, "loads", row))


def _progress_columns(target: object) -> Row:
    if is_a(target, Engine):
        return {"target_engine_id": engine_ids(target), "progress": int(target.state.iteration)}
    if is_a(target, Optimizer):
        optimizer = innermost(target)
        return {"optimizer_id": optimizer_ids(optimizer), "progress": optimizer_steps(optimizer)}
    return {}


def _model_columns(model: nn.Module, state: object, result: Any, is_untouched: bool) -> Row:
    fit = fit_of(model, state, *result)
    return fit | {
        "target": type(unwrapped(model)).__name__,
        "model_id": model_ids(unwrapped(model)),
        "weights": weights_fingerprint(named_weights(state).values()),
        "weights_after": weights_fingerprint(named_weights(model).values()),
        "aliased": fit["aliased"] and is_untouched,
    }
