"""The `metric_objects` table: the metrics that are attached to an engine, read from its handlers."""

import sys
import types
from collections.abc import Iterator

from ignite.engine.engine import Engine
from ignite.metrics import Metric

from event_recorder.identity import ByIdentity, Numbering
from event_recorder.introspect.ignite import metrics
from event_recorder.introspect.ignite.handlers import users_handler
from event_recorder.introspect.python.frames import in_package, is_users, stack_from
from event_recorder.probes.construction import made_at, note_made
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.patching import Patches
from event_recorder.schema import Channel, event_name

_metric_ids = Numbering()
#: The function of Ignite's that made a metric of other metrics, such as `Fbeta`.
_makers: ByIdentity[str] = ByIdentity()


def install(patches: Patches) -> None:
    register(patches, AttachedMetrics)
    patches.after(Metric, "__init__", _note_made)


def _note_made(result: None, metric: Metric, /, *args: object, **kwargs: object) -> None:
    note_made(result, metric)
    for frame in stack_from(sys._getframe(1)):
        if is_users(frame.f_code.co_filename):
            break
        if in_package(frame.f_code.co_filename, "ignite"):
            _makers.put(metric, frame.f_code.co_name)


class AttachedMetrics(Probe):
    channel = Channel.OUTPUT

    def run_started(self) -> None:
        once = self.run.history.metric_objects
        for event, metric, name in _attached(self.run.engine):
            key = (_metric_ids(metric), name)
            if not once.due_to(key):
                continue
            source = metrics.source_of(metric)
            row = {
                "metric": type(metric).__name__,
                "metric_id": _metric_ids(metric),
                "name": name,
                "event": event_name(event),
                "better": metrics.better_way(metric, _makers.get(metric)),
                "source_id": None if source is None else _metric_ids(source),
                "location": made_at.get(metric),
            }
            once.write(row, key=key)


def _attached(engine: Engine) -> Iterator[tuple[object, Metric, str]]:
    """A metric attaches its method `completed`, with its name as the last argument."""
    for event, entries in list(engine._event_handlers.items()):
        for function, args, _ in entries:
            method = users_handler(function)
            is_named = bool(args) and type(args[-1]) is str
            if is_named and type(method) is types.MethodType and metrics.is_metric(method.__self__):
                yield event, method.__self__, args[-1]
