"""The `batch_indices` table: which samples a batch held.

The indices of every batch, with the batches' means, are a linear system that gives away each target. So they stay in
memory, and are written only for the few steps that someone will want to look into.
"""

import inspect
import sys
from collections import deque

from ignite.metrics import Metric

from event_recorder.identity import ByIdentity, is_a
from event_recorder.introspect.torch.layers import frames_of
from event_recorder.introspect.torch.loaders import Delivery, LoaderIterator, Requests
from event_recorder.introspect.torch.samples import nonfinite_positions
from event_recorder.probes.hooks import Incident, Probe, register
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel

_MOST_INDICES = 65_536
#: An incident on a device is noticed as many steps late as the host has run ahead.
_REMEMBERED_STEPS = 16
_METRIC_UPDATE = inspect.unwrap(Metric.iteration_completed).__code__

_requests: ByIdentity[Requests] = ByIdentity()


def install(patches: Patches) -> None:
    register(patches, Indices)
    patches.wrap(LoaderIterator, "_next_index", _next_index)


def _next_index(original: Original, iterator: LoaderIterator) -> object:
    __tracebackhide__ = True
    if Channel.DATA not in local.lane.scope.channels:
        return original(iterator)
    requests = _before_draw(iterator)
    drawn = original(iterator)
    if requests is not None:
        _after_draw(requests, iterator, drawn)
    return drawn


@contained
def _before_draw(iterator: LoaderIterator) -> Requests:
    requests = _requests.get(iterator) or _requests.put(iterator, Requests(iterator))
    _announce(requests.before_draw(iterator))
    return requests


@contained
def _after_draw(requests: Requests, iterator: LoaderIterator, drawn: object) -> None:
    _announce(requests.after_draw(iterator, drawn))


def _announce(delivery: Delivery | None) -> None:
    if delivery is not None and (probe := Indices.of(current_run())) is not None:
        probe.delivered(delivery)


class Indices(Probe):
    """Wrong indices would be worse than none.

    The engine's own loader is always followed. One behind a generator or a wrapper is followed only while it returns
    exactly one batch before each step: a wrapper that reads ahead, mixes loaders or replays batches does not.
    """

    channel = Channel.DATA

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        #: That of the latest step's batch.
        self.current: Delivery | None = None
        self._next: Delivery | None = None
        self._recent: deque[tuple[int, Delivery]] = deque(maxlen=_REMEMBERED_STEPS)
        self._is_in_lockstep = True
        self._has_stepped = False

    def delivered(self, delivery: Delivery) -> None:
        if self.run.doing == "step":
            return
        batches = self.run.engine._dataloader_iter
        if batches is delivery.iterator():
            # A handler that takes a batch for itself does not give it to the step.
            if self.run.doing == "fetch":
                self._next = delivery
        elif not is_a(batches, LoaderIterator):
            began_earlier = not self._has_stepped and delivery.position > 0
            if began_earlier or self._next is not None:
                self._is_in_lockstep = False
            delivery.is_in_order = False  # the wrapper may have rearranged it
            self._next = delivery if self._is_in_lockstep else None

    def before_step(self, batch: object) -> None:
        self.current, self._next = self._next, None
        self._has_stepped = True
        if self.current is None:
            self._is_in_lockstep = False
            return
        if id(batch) != self.run.fetched_id:  # a handler has put another in its place
            self.current.is_in_order = False
        self._recent.append((self.run.iteration, self.current))
        if self.run.is_requested():
            self._write("requested", self.run.iteration, self.current)

    def incident(self, incident: Incident) -> None:
        if (delivery := self.delivery_at(incident.iteration)) is not None:
            self._write(incident.kind, incident.iteration, delivery)

    def fetch_failed(self) -> None:
        if self._next is not None and self._next.has_failed:
            self._write("fetch", self.run.iteration, self._next)

    def run_ended(self, outcome: str) -> None:
        """A metric that raises has as a rule met a bad label. Any other handler's error is not the batch's."""
        error = sys.exc_info()[1]
        if outcome != "raised" or error is None or self.current is None:
            return
        updates = (frame for frame in frames_of(error) if frame.f_code is _METRIC_UPDATE)
        if any(frame.f_locals["engine"] is self.run.engine for frame in updates):
            self._write("error", self.run.iteration, self.current)

    def delivery_at(self, iteration: int) -> Delivery | None:
        return dict(self._recent).get(iteration)

    def _write(self, reason: str, iteration: int, delivery: Delivery) -> None:
        indices = delivery.indices
        if indices is None:
            return
        row = {"reason": reason, "count": len(indices), "indices": indices[:_MOST_INDICES]}
        if reason == "non-finite" and delivery is self.current and delivery.is_in_order:
            positions = nonfinite_positions(self.run.engine.state.batch, len(indices))
            row["nonfinite_indices"] = [indices[position] for position in positions[:_MOST_INDICES]]
        write_row("batch_indices", row | self.run.counters_at(iteration))
