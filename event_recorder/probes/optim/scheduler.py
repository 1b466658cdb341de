"""The `scheduler_steps` and `schedulers` tables, for torch's schedulers and Ignite's."""

import threading
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from ignite.handlers.param_scheduler import ParamScheduler
from torch.optim import Optimizer, lr_scheduler

from event_recorder.identity import ByIdentity, scheduler_ids
from event_recorder.introspect.python.frames import is_users
from event_recorder.introspect.python.objects import attributes, subclasses
from event_recorder.introspect.torch.compiler import uncompiled
from event_recorder.introspect.torch.optimizers import Group, groups_of, innermost
from event_recorder.introspect.torch.tensors import scalar
from event_recorder.probes.construction import made_at, note_made
from event_recorder.probes.emit import emit
from event_recorder.probes.optim.optimizers import known_optimizer
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import Once
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel, Row
from event_recorder.stats.numbers import Numbers

BASE_CLASSES = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau, ParamScheduler)
_HORIZONS = ("total_steps", "T_max", "total_iters", "T_0", "cycle_size", "step_size", "milestones")


@dataclass
class KnownScheduler:
    #: `scheduler` and `scheduler_id`.
    labels: Row
    sites: dict[Hashable, Site] = field(default_factory=dict)
    row: Once = field(default_factory=lambda: Once("schedulers"))


class _Thread(threading.local):
    #: Inside a scheduler's constructor or step, which may call its base class's and other schedulers'.
    busy = False


_thread = _Thread()
_known: ByIdentity[KnownScheduler] = ByIdentity()
_patched: weakref.WeakSet[type] = weakref.WeakSet()


def known_scheduler(scheduler: object) -> KnownScheduler:
    known = _known.get(scheduler)
    if known is None:
        labels = {"scheduler": type(scheduler).__name__, "scheduler_id": scheduler_ids(scheduler)}
        known = _known.put(scheduler, KnownScheduler(labels))
    return known


def install(patches: Patches) -> None:
    patches.on_undo(_patched.clear)
    _patch_classes(patches)


def _patch_classes(patches: Patches) -> None:
    """Many schedulers override `step` without calling their base class's, so each class is patched by itself.

    The user's own classes are left alone: cloudpickle stores those whole, and would store the patch.
    """
    for base in BASE_CLASSES:
        method = "__call__" if base is ParamScheduler else "step"
        for kind in subclasses(base).difference(_patched):
            _patched.add(kind)
            for name, wrapper in (("__init__", _construct), (method, _step)):
                function = vars(kind).get(name)
                if type(function) is types.FunctionType and not is_users(function.__code__.co_filename):
                    patches.wrap(kind, name, wrapper)


def _construct(original: Original, scheduler: object, *args: object, **kwargs: object) -> None:
    __tracebackhide__ = True
    was_busy = _thread.busy
    try:
        _thread.busy = True
        original(scheduler, *args, **kwargs)
    finally:
        _thread.busy = was_busy
    if not was_busy:
        _note_made(scheduler)


@uncompiled
@contained
def _note_made(scheduler: object) -> None:
    note_made(None, scheduler)
    known_scheduler(scheduler)
    if type(scheduler) not in _patched and active.patches is not None:
        _patch_classes(active.patches)


def _step(original: Original, scheduler: object, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    numbers = _values_before(scheduler)
    if numbers is None:
        return original(scheduler, *args, **kwargs)
    try:
        _thread.busy = True
        result = original(scheduler, *args, **kwargs)
    finally:
        _thread.busy = False
    _write_step(scheduler, numbers)
    return result


def _scheduled(scheduler: object) -> tuple[object, str, dict[int, Group]]:
    """Its optimizer, the setting that it changes, and its parameter groups by index."""
    own = attributes(scheduler)
    optimizer, only = innermost(own.get("optimizer")), own.get("param_group_index")
    groups = {index: group for index, group in enumerate(groups_of(optimizer)) if only in (None, index)}
    return optimizer, own.get("param_name", "lr"), groups


@uncompiled
@contained
def _values_before(scheduler: object) -> Numbers | None:
    if _thread.busy or Channel.OPTIM not in local.lane.scope.channels:
        return None
    _, setting, groups = _scheduled(scheduler)
    if not groups:
        return None
    numbers = Numbers(len(groups), 2)
    for row, group in enumerate(groups.values()):
        numbers.put((row, 0), scalar(group.get(setting)))
    return numbers


@uncompiled
@contained
def _write_step(scheduler: object, numbers: Numbers) -> None:
    optimizer, setting, groups = _scheduled(scheduler)
    known, key = known_scheduler(scheduler), (id(optimizer), setting, *groups)
    if key not in known.sites:
        labels = {**known.labels, **known_optimizer(optimizer).labels, "setting": setting}
        known.sites[key] = Site("scheduler_steps", *({**labels, "group": index} for index in groups))
    for row, group in enumerate(groups.values()):
        numbers.put((row, 1), scalar(group.get(setting)))
    emit(known.sites[key], numbers)


def schedulers_of(optimizer: object) -> list[object]:
    return [scheduler for scheduler, _ in _known.items() if _scheduled(scheduler)[0] is optimizer]


def note_schedulers(optimizer: Optimizer) -> None:
    for scheduler in schedulers_of(optimizer):
        known = known_scheduler(scheduler)
        row = {"location": made_at.get(scheduler), "horizon": _horizon(scheduler)}
        known.row.write(known.labels | known_optimizer(optimizer).labels | row)


def _horizon(scheduler: object) -> int | None:
    own = attributes(attributes(scheduler).get("lr_scheduler", scheduler))  # Ignite's wrapper holds torch's
    value = next((own[name] for name in _HORIZONS if name in own), None)
    if isinstance(value, list | dict):
        value = max(value, default=None)
    return value if type(value) is int and abs(value) < 2**63 else None
