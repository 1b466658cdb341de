"""The `state_loads` table: `load_state_dict` of models, optimizers, schedulers, scalers, engines and savers."""

import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from event_recorder.identity import ByIdentity, is_a, model_ids
from event_recorder.introspect.ignite.checkpoints import ROLES, fit_of, named_weights, role_of
from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.python.objects import subclasses
from event_recorder.introspect.torch.compiler import uncompiled
from event_recorder.introspect.torch.modules import parts_of, unwrapped
from event_recorder.probes.checkpoints.files import reads
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row
from event_recorder.runtime.schedule import is_milestone
from event_recorder.schema import Row
from event_recorder.stats.weights import are_unrelated, weight_samples, weights_fingerprint
from event_recorder.text import listing

#: These fill a model's tensors without calling its `load_state_dict`.
_OTHER_LOADERS = ("transformers", "diffusers", "accelerate", "deepspeed", "torch.distributed.checkpoint")


@dataclass
class _Loads:
    count: int = 0
    #: The number of the last file that had been read when one of them got a row.
    read: int = 0
    #: Of a model that was loaded outside any run: some of its weights, until a run uses it.
    samples: list[NDArray[np.float32]] = field(default_factory=list)


class _Thread(threading.local):
    #: Inside a load, which may call those of its base class and of its parts.
    busy = False


_thread = _Thread()
_loads: ByIdentity[_Loads] = ByIdentity()


def install(patches: Patches) -> None:
    patches.wrap(nn.Module, "load_state_dict", _load_state_dict)
    for role, bases in ROLES.items():
        overriding = {kind for base in bases for kind in subclasses(base)} if role == "scheduler" else set(bases)
        for kind in overriding - {nn.Module}:
            if "load_state_dict" in vars(kind) and kind.__module__.startswith(("torch.", "ignite.")):
                patches.wrap(kind, "load_state_dict", _load_state_dict)


def was_loaded(thing: object) -> bool | None:
    """Whether state was loaded into it, or for a model into a part of it. None if that may have happened unseen."""
    if not is_a(thing, nn.Module):
        return _loads.get(thing) is not None
    if any(_loads.get(part.module) is not None for part in parts_of(thing)):
        return True
    return None if any(name in sys.modules for name in _OTHER_LOADERS) else False


def was_reinitialised(model: nn.Module) -> bool | None:
    """Whether nothing is left of what was loaded into a model. This is told once, and is otherwise None."""
    loads = _loads.get(model)
    if loads is None or not loads.samples:
        return None
    before, loads.samples = loads.samples, []
    return are_unrelated(before, weight_samples(named_weights(model).values()))


def _load_state_dict(original: Original, target: object, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    was_busy = _thread.busy
    try:
        _thread.busy = True
        result = original(target, *args, **kwargs)
    finally:
        _thread.busy = was_busy
    if not was_busy:
        _note_load(target, args[0] if args else kwargs.get("state_dict"), result)
    return result


@uncompiled
@contained
def _note_load(target: object, state: object, result: object) -> None:
    loads = _loads.get(target) or _loads.put(target, _Loads())
    loads.count += 1
    last_read = reads[-1].number if reads else 0
    is_routine = local.lane.scope.engine is not None and last_read == loads.read
    if is_routine and not is_milestone(loads.count, 4):  # a target network is loaded in every step
        return
    loads.read = last_read
    role = role_of(target)
    row: Row = {"role": role, "target": type(target).__name__, "location": user_location()}
    if is_a(target, nn.Module):
        row |= _model_columns(target, state, result)
        _mark_loaded(target)
        sources = (read for read in reversed(reads) if row["weights"] in read.weights)
    else:
        sources = (read for read in reversed(reads) if role in read.roles)
    row["file"] = next((read.file for read in sources), None)
    active.when_writing(partial(write_row, "state_loads", row))


def _mark_loaded(model: nn.Module) -> None:
    for _, module, _ in parts_of(model):
        loads = _loads.get(module) or _loads.put(module, _Loads())
        is_watched = module is unwrapped(model) and local.lane.scope.engine is None
        loads.samples = weight_samples(named_weights(module).values()) if is_watched else []


def _model_columns(model: nn.Module, state: object, result: Any) -> Row:
    missing, unexpected = result
    fit = fit_of(model, state, missing, unexpected)
    return {
        "target": type(unwrapped(model)).__name__,
        "model_id": model_ids(unwrapped(model)),
        "weights": weights_fingerprint(named_weights(state).values()),
        "weights_after": weights_fingerprint(named_weights(model).values()),
        "matched": fit.matched,
        "missing": len(missing),
        "unexpected": len(unexpected),
        "missing_keys": listing(missing, 4),
        "unexpected_keys": listing(map(str, unexpected), 4),
        "renamed": fit.renamed,
        "head_missing": fit.is_head_missing,
        "aliased": fit.is_aliased,
    }
