"""The `metric_objects` and `metric_computations` tables. An update only counts, in memory; `compute` writes the row."""

import sys
import types
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ignite.engine.engine import Engine
from ignite.engine.events import Events
from ignite.metrics import Metric

from event_recorder.identity import ByIdentity, Numbering
from event_recorder.introspect.ignite import metrics
from event_recorder.introspect.ignite.handlers import users_handler
from event_recorder.introspect.python.frames import PACKAGE, in_package, is_users, user_location
from event_recorder.introspect.torch.compiler import is_compiling
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import Scope, local
from event_recorder.runtime.patching import Original, Patches, PortableMethod, routed
from event_recorder.runtime.rows import Once, write_row
from event_recorder.schema import Channel, Row, event_name

#: A run's site and its epoch.
Epoch = tuple[int, object]


@dataclass
class _Tally:
    """What has been done to one metric object."""

    labels: Row
    better: str | None
    #: Inside one of its methods, which may call its base class's.
    busy: bool = False
    total_resets: int = 0
    total_updates: int = 0
    total_computations: int = 0
    # Since the last reset:
    updates: int = 0
    examples: int = 0
    epochs: int = 0
    fed_by: set[int] = field(default_factory=set)
    # In the epoch of the last update, and in that of the last computation:
    updated_in: Epoch | None = None
    discarded: int = 0
    computed_in: Epoch | None = None
    computations: int = 0
    #: The user's own fields after the last reset, and how many resets in a row have left each as updates had made it.
    after_reset: dict[str, float] = field(default_factory=dict)
    survivals: Counter[str] = field(default_factory=Counter)
    untransformed_at: str | None = None


_metric_ids = Numbering()
_tallies: ByIdentity[_Tally] = ByIdentity()
#: For each engine, by a metric's id and name.
_introduced: ByIdentity[dict[tuple[int, str], Once]] = ByIdentity()
_patched: weakref.WeakSet[type] = weakref.WeakSet()


def install(patches: Patches) -> None:
    register(patches, AttachedMetrics)
    patches.on_undo(_patched.clear)
    patches.wrap(Metric, "__init__", _make)


def _make(original: Original, metric: Metric, /, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    original(metric, *args, **kwargs)
    _note_made(metric)


@contained
def _note_made(metric: Metric) -> None:
    maker, frame = None, sys._getframe().f_back
    while frame is not None and not is_users(frame.f_code.co_filename):
        maker = frame.f_code.co_name if in_package(frame.f_code.co_filename, "ignite") else maker
        frame = frame.f_back
    _follow(metric, user_location(), maker)


def _follow(metric: Metric, location: str | None = None, maker: str | None = None) -> _Tally:
    """Each class has its own `reset`, `update` and `compute`, so each is patched when one of its kind turns up."""
    for kind in type(metric).__mro__:
        if active.patches is not None and issubclass(kind, Metric) and kind is not Metric and kind not in _patched:
            _patched.add(kind)
            for name, wrapper in (("reset", _reset), ("update", _update), ("compute", _compute)):
                if type(method := vars(kind).get(name)) is types.FunctionType:
                    active.patches.set(kind, name, PortableMethod(method, routed(method, wrapper)))
    tally = _tallies.get(metric)
    if tally is None:
        labels = {"metric": type(metric).__name__, "metric_id": _metric_ids(metric), "location": location}
        tally = _tallies.put(metric, _Tally(labels, metrics.better_way(metric, maker)))
    return tally


class AttachedMetrics(Probe):
    channel = Channel.OUTPUT

    def run_started(self) -> None:
        _introduce(self.run.engine)


def _introduce(engine: Engine) -> None:
    """Write a row for each metric that is attached to an engine, unless the recording has it."""
    known = _introduced.get(engine) or _introduced.put(engine, {})
    attached = _attached(engine)
    for event, metric, name in attached:
        tally = _follow(metric)
        once = known.setdefault((tally.labels["metric_id"], name), Once("metric_objects"))
        if once.is_due:
            recipe = metrics.recipe(metric)
            twin = next(other for _, other, _ in attached if other is metric or _is_made_alike(other, recipe))
            row = {"name": name, "event": event_name(event), "better": tally.better or metrics.better_way(metric)}
            once.write({**tally.labels, **row, "same_as": None if twin is metric else _metric_ids(twin)})


def _is_made_alike(metric: Metric, recipe: Hashable | None) -> bool:
    return recipe is not None and metrics.recipe(metric) == recipe


def _attached(engine: Engine) -> list[tuple[object, Metric, str]]:
    found: list[tuple[object, Metric, str]] = []
    for event, entries in list(engine._event_handlers.items()):
        for function, args, _ in entries:
            method = users_handler(function)
            if (
                type(method) is types.MethodType
                and metrics.is_metric(method.__self__)
                and args
                and type(args[-1]) is str
            ):
                found.append((event, method.__self__, args[-1]))
    return found


def _idle_tally(metric: Metric) -> _Tally | None:
    if is_compiling() or Channel.OUTPUT not in local.lane.scope.channels:
        return None
    tally = _tallies.get(metric)
    return None if tally is None or tally.busy else tally


def _reset(original: Original, metric: Metric, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (tally := _idle_tally(metric)) is None:
        return original(metric, *args, **kwargs)
    # Fields are looked at only after several updates, as a batch-wise metric is reset in every iteration.
    before = contained(metrics.accumulators)(metric) if tally.updates > 1 or not tally.total_resets else None
    try:
        tally.busy = True
        result = original(metric, *args, **kwargs)
    finally:
        tally.busy = False
    if before:
        _note_survivors(metric, tally, before)
    tally.total_resets += 1
    tally.discarded += tally.updates
    tally.updates = tally.examples = tally.epochs = 0
    tally.fed_by.clear()
    return result


@contained
def _note_survivors(metric: Metric, tally: _Tally, before: dict[str, float]) -> None:
    after = metrics.accumulators(metric)
    for name, size in before.items():
        has_survived = after.get(name) == size != tally.after_reset.get(name, size)
        tally.survivals[name] = tally.survivals[name] + 1 if has_survived else 0
    tally.after_reset = after


def _update(original: Original, metric: Metric, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (tally := _idle_tally(metric)) is None:
        return original(metric, *args, **kwargs)
    _count_update(metric, tally, args[0] if args else None)
    try:
        tally.busy = True
        return original(metric, *args, **kwargs)
    except Exception:
        _note_computation(metric, tally, "raised")
        raise
    finally:
        tally.busy = False


@contained
def _count_update(metric: Metric, tally: _Tally, output: object) -> None:
    scope = local.lane.scope
    epoch = (scope.site.id, scope.epoch)
    if epoch != tally.updated_in or not tally.updates:
        _begin_updates(metric, tally, scope, epoch)
    tally.total_updates += 1
    tally.updates += 1
    tally.examples += metrics.examples_in(output)


def _begin_updates(metric: Metric, tally: _Tally, scope: Scope, epoch: Epoch) -> None:
    """At the first update of an epoch, and the first after a reset."""
    if epoch != tally.updated_in:
        tally.updated_in, tally.discarded = epoch, 0
    tally.epochs += 1
    if scope.engine_id is not None:
        tally.fed_by.add(scope.engine_id)
    transform = None if tally.total_updates else metrics.users_transform(metric)
    if transform is not None and _is_called_by_hand() and not metrics.is_mentioned(transform):
        tally.untransformed_at = user_location()


def _is_called_by_hand() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return is_users(frame.f_code.co_filename) and frame.f_code.co_name not in ("iteration_completed", "update")


def _compute(original: Original, metric: Metric, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (tally := _idle_tally(metric)) is None:
        return original(metric, *args, **kwargs)
    tally.total_computations += 1
    try:
        tally.busy = True
        result = original(metric, *args, **kwargs)
    except Exception:
        _note_computation(metric, tally, "raised")
        raise
    finally:
        tally.busy = False
    _note_computation(metric, tally, "ran")
    return result


@contained
def _note_computation(metric: Metric, tally: _Tally, status: str) -> None:
    scope = local.lane.scope
    epoch = (scope.site.id, scope.epoch)
    tally.computations = tally.computations + 1 if epoch == tally.computed_in else 1
    tally.computed_in = epoch
    event = None if scope.engine is None else scope.engine.last_event_name
    if tally.computations.bit_count() > 1 and status == "ran" and event is not Events.EPOCH_COMPLETED:
        return
    counts = ("total_resets", "total_updates", "total_computations", "updates", "examples", "epochs", "discarded")
    row = {
        **tally.labels,
        **{name: getattr(tally, name) for name in counts},
        "status": status,
        "event": None if event is None else event_name(event),
        "fed_by": sorted(tally.fed_by),
        "running": metrics.is_running(metric),
        "references": metrics.references_to_results(scope.engine),
        "not_reset": ", ".join(name for name, times in tally.survivals.items() if times >= 2) or None,
        "untransformed_at": tally.untransformed_at,
    }
    write_row("metric_computations", row)
