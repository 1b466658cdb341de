"""The `metric_objects` table: the metrics that are attached to an engine, read from its handlers."""

import sys
import types
from typing import NamedTuple

from ignite.engine.engine import Engine
from ignite.metrics import Metric

from event_recorder.identity import ByIdentity, Numbering
from event_recorder.introspect.ignite import metrics
from event_recorder.introspect.ignite.handlers import users_handler
from event_recorder.introspect.python.frames import in_package, is_users, user_location
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import Once
from event_recorder.schema import Channel, event_name


class _Origin(NamedTuple):
    location: str | None = None
    #: The function of Ignite's that made it of other metrics, such as `Fbeta`.
    maker: str | None = None


class _Attached(NamedTuple):
    event: object
    metric: Metric
    name: str


_metric_ids = Numbering()
_origins: ByIdentity[_Origin] = ByIdentity()
#: For each engine, by a metric's id and name.
_introduced: ByIdentity[dict[tuple[int, str], Once]] = ByIdentity()


def install(patches: Patches) -> None:
    register(patches, AttachedMetrics)
    patches.after(Metric, "__init__", _note_made)


def _note_made(metric: Metric) -> None:
    maker = None
    frame = sys._getframe().f_back
    while frame is not None and not is_users(frame.f_code.co_filename):
        if in_package(frame.f_code.co_filename, "ignite"):
            maker = frame.f_code.co_name
        frame = frame.f_back
    _origins.put(metric, _Origin(user_location(), maker))


class AttachedMetrics(Probe):
    channel = Channel.OUTPUT

    def run_started(self) -> None:
        engine = self.run.engine
        known = _introduced.get(engine) or _introduced.put(engine, {})
        for event, metric, name in _attached(engine):
            once = known.setdefault((_metric_ids(metric), name), Once("metric_objects"))
            if not once.is_due:
                continue
            origin = _origins.get(metric) or _Origin()
            source = metrics.source_of(metric)
            row = {
                "metric": type(metric).__name__,
                "metric_id": _metric_ids(metric),
                "name": name,
                "event": event_name(event),
                "better": metrics.better_way(metric, origin.maker),
                "source_id": None if source is None else _metric_ids(source),
                "location": origin.location,
            }
            once.write(row)


def _attached(engine: Engine) -> list[_Attached]:
    """A metric attaches its method `completed`, with its name as the last argument."""
    found = []
    for event, entries in list(engine._event_handlers.items()):
        for function, args, _ in entries:
            method = users_handler(function)
            is_named = bool(args) and type(args[-1]) is str
            if is_named and type(method) is types.MethodType and metrics.is_metric(method.__self__):
                found.append(_Attached(event, method.__self__, args[-1]))
    return found
