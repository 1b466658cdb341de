"""The `device_times` table. The host runs ahead of a GPU, so only the GPU's own events tell what a step took there."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from event_recorder.introspect.torch import devices
from event_recorder.probes import emit
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import Pending, write_pending
from event_recorder.runtime.schedule import is_milestone
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel
from event_recorder.storage.journal.records import NULL

#: No more steps are timed while the device is so many behind, and no more marks are set in one step.
_MOST_WAITING, _MOST_MARKS = 256, 64
_SITE = Site("device_times", {})


class _Mark(NamedTuple):
    #: The part of the step that ends here.
    ends: str | None
    event: Any
    clock: float

    def since(self, earlier: "_Mark") -> tuple[float, float]:
        """The device's nanoseconds, and the host's."""
        return earlier.event.elapsed_time(self.event) * 1e6, (self.clock - earlier.clock) * 1e9


class _Step(NamedTuple):
    row: Pending
    #: The end of the step before.
    previous: _Mark | None
    marks: list[_Mark]

    def write(self) -> None:
        first, last = self.marks[0], self.marks[-1]
        parts = {"backward": 0.0, "optimizer": 0.0}
        for before, mark in zip(self.marks, self.marks[1:], strict=False):
            if mark.ends is not None:
                parts[mark.ends] += mark.since(before)[0]
        lag = max(on_device - on_host for on_device, on_host in (mark.since(first) for mark in self.marks))
        gaps = (NULL, NULL) if self.previous is None else first.since(self.previous)
        self.row.fill(array("d", [last.since(first)[0], *parts.values(), lag, *gaps]).tobytes())


#: An evaluator's last steps are read by its trainer.
_waiting: deque[_Step] = deque()


def install(patches: Patches) -> None:
    if torch.backends.cuda.is_built():
        register(patches, DeviceTimes)
        patches.on_undo(_waiting.clear)


class DeviceTimes(Probe):
    channel = Channel.EVENTS
    _record_event: Callable[[], Any] | None = None
    _step: _Step | None = None
    _previous: _Mark | None = None

    def before_step(self, batch: object) -> None:
        if self._record_event is None:
            # The first steps may move the model, or show which it is.
            if not is_milestone(self.run.schedule.step_of_run) or not devices.has_started_cuda():
                return
            self._record_event = devices.timing_events(self.run.models.accelerators())
        previous, self._previous = self._previous, None
        if self._record_event is not None and len(_waiting) < _MOST_WAITING and emit.can_measure():
            self._step = _Step(write_pending(_SITE), previous, [])
            self._mark()

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        self._mark()

    def after_backward(self) -> None:
        self._mark("backward")

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._mark()

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        self._mark("optimizer")

    def _mark(self, ends: str | None = None, most: int = _MOST_MARKS) -> None:
        step = self._step
        if step is not None and self._record_event is not None and len(step.marks) < most and emit.can_measure():
            step.marks.append(_Mark(ends, self._record_event(), perf_counter()))

    def after_step(self, output: object) -> None:
        if self._step is not None:
            self._mark(most=_MOST_MARKS + 1)
            self._previous = self._step.marks[-1]
            _waiting.append(self._step)
            self._step = None
        self._write_what_is_done()

    def step_failed(self, error: BaseException | None) -> None:
        self._step = None

    def run_ended(self, outcome: str) -> None:
        if outcome != "raised":
            self._write_what_is_done()

    def _write_what_is_done(self) -> None:
        while _waiting and emit.can_measure() and all(mark.event.query() for mark in _waiting[0].marks):
            _waiting.popleft().write()
