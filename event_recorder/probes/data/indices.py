"""The `batch_indices`, `failed_batches` and `nonfinite_samples` tables: which samples a batch holds."""

import math
from collections.abc import Sequence

import torch

from event_recorder.identity import ByIdentity, is_a
from event_recorder.introspect.torch.loaders import Delivery, LoaderIterator, Requests
from event_recorder.introspect.torch.samples import nonfinite_positions
from event_recorder.introspect.torch.tensors import host_number
from event_recorder.probes.engine.dataloader import Fetch
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel

_MOST_IN_EVERY_STEP = 1024
_MOST_ON_FAILURE = 65_536
_requests: ByIdentity[Requests] = ByIdentity()


def install(patches: Patches) -> None:
    register(patches, Indices)
    patches.wrap(LoaderIterator, "_next_index", _next_index)


def _next_index(original: Original, iterator: LoaderIterator) -> object:
    __tracebackhide__ = True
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
        #: Those of the latest step's batch.
        self.current: list[int] | None = None
        self._next: Delivery | None = None
        self._is_in_step = False
        self._is_in_lockstep = True
        self._has_stepped = False
        self._was_nonfinite = False

    def delivered(self, delivery: Delivery) -> None:
        if self._is_in_step:
            return
        batches = self.run.engine._dataloader_iter
        if type(batches) is Fetch:
            batches = batches.parts[1]
        if batches is delivery.iterator():
            self._next = delivery
        elif not is_a(batches, LoaderIterator):
            began_earlier = not self._has_stepped and delivery.position > 0
            if began_earlier or self._next is not None:
                self._is_in_lockstep = False
            self._next = delivery if self._is_in_lockstep else None

    def before_step(self, batch: object) -> None:
        delivery, self._next = self._next, None
        self._is_in_step = self._has_stepped = True
        if delivery is None:
            self.current, self._is_in_lockstep = None, False
            return
        self.current = indices = delivery.indices
        if indices is not None and self.run.is_due(Channel.DATA):
            write_row("batch_indices", {"count": len(indices), "indices": indices[:_MOST_IN_EVERY_STEP]})

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        indices = self.current
        if indices is None or self._was_nonfinite or not self._is_in_step or not roots:
            return
        loss = host_number(roots[0])
        if loss is not None and not math.isfinite(loss):
            self._was_nonfinite = True
            for path, positions in nonfinite_positions(self.run.engine.state.batch, len(indices)).items():
                broken = [indices[position] for position in positions[:_MOST_IN_EVERY_STEP]]
                write_row("nonfinite_samples", {"path": path, "indices": broken})

    def after_step(self, output: object) -> None:
        self._is_in_step = False

    def step_failed(self, error: BaseException) -> None:
        self._is_in_step = False
        _note_failure("step", self.current)

    def run_ended(self, outcome: str) -> None:
        if outcome == "raised" and self._next is not None and self._next.has_failed:
            _note_failure("fetch", self._next.indices)


def _note_failure(during: str, indices: list[int] | None) -> None:
    if indices is not None:
        write_row("failed_batches", {"during": during, "count": len(indices), "indices": indices[:_MOST_ON_FAILURE]})
