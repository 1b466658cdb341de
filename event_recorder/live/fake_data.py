"""Feeding an engine its first batch over and over."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from event_recorder.identity import ByIdentity
from event_recorder.probes.hooks import Observer
from event_recorder.probes.run import Run


class FakeData(Observer):
    def __init__(self) -> None:
        self._first_batches: ByIdentity[tuple[object]] = ByIdentity()

    def before_fetch(self, run: Run) -> None:
        batches: Any = run.engine._dataloader_iter
        run.engine._dataloader_iter = map(partial(self._next, run), [batches])  # lazily, to be timed as a fetch

    def _next(self, run: Run, batches: Iterator[object]) -> object:
        run.engine._dataloader_iter = batches
        first = self._first_batches.get(run)
        # An epoch of unknown length has to be read to its end once, or it would have none.
        if first is None or run.engine.state.epoch_length is None:
            batch = next(batches)
            first = first or self._first_batches.put(run, (batch,))
        return _fresh(first[0])


def _fresh(batch: Any, depth: int = 4) -> Any:
    """New containers around the same tensors, for a step that pops or replaces items."""
    if depth and type(batch) is dict:
        return {key: _fresh(item, depth - 1) for key, item in batch.items()}
    if depth and type(batch) in (list, tuple):
        return type(batch)(_fresh(item, depth - 1) for item in batch)
    return batch
