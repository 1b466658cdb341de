"""The `metrics` table, taken when an epoch or a run ends."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from event_recorder.identity import is_a
from event_recorder.introspect.python.objects import field
from event_recorder.introspect.python.values import items_of
from event_recorder.introspect.torch.tensors import (
    host_number,
    is_array,
    is_tensor,
    plain,
    scalar,
    shape_of,
    unobserved,
)
from event_recorder.probes.emit import emit_values
from event_recorder.probes.engines import MetricMark
from event_recorder.probes.hooks import Probe
from event_recorder.probes.run import Run
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel

_MOST_CLASSES = 1000


@lru_cache(maxsize=64)
def _site(names: tuple[str, ...], carried: frozenset[str]) -> Site:
    return Site("metrics", *({"name": name, "carried": name in carried} for name in names))


class Metrics(Probe):
    channel = Channel.OUTPUT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        #: What tells whether each has changed: its text, or the identity of a tensor on a device.
        self._written: dict[str, str | int] = {}
        #: Ignite never clears the dict, so what the program adds after a run is still there in the next.
        self._carried: set[MetricMark] = set()

    def run_started(self) -> None:
        history = self.run.history
        if history.preset_metrics is None:
            history.preset_metrics = {str(key) for key, _ in self._items()}
        self._carried = {mark for mark in self._marks() - history.measured if mark[0] not in history.preset_metrics}

    def run_ended(self, outcome: str) -> None:
        self.run.history.measured = self._marks() - self._carried

    def epoch_ended(self) -> None:
        self._write(unless={})

    def run_completed(self) -> None:
        self._write(unless=self._written)

    def _write(self, unless: dict[str, str | int]) -> None:
        self._written = {}
        changed = {}
        for key, value in self._items():
            for name, number in _numbers(str(key), value):
                self._written[name] = repr(number) if type(number) is float else id(value)
                if self._written[name] != unless.get(name):
                    changed[name] = number
        if changed:
            carried = frozenset(name for name, *_ in self._carried & self._marks())
            emit_values(_site(tuple(changed), carried), list(changed.values()))

    def _items(self) -> list[tuple[object, object]]:
        metrics = field(self.run.engine.state, "metrics")
        return list(dict.items(metrics)) if is_a(metrics, dict) else []

    def _marks(self) -> set[MetricMark]:
        numbers = ((key, value, host_number(value)) for key, value in self._items())
        return {(str(key), id(value), repr(number)) for key, value, number in numbers if number is not None}


@unobserved
def _numbers(name: str, value: object) -> list[tuple[str, float | torch.Tensor]]:
    """A metric's one number, or its number for each class."""
    if (number := scalar(value)) is not None:
        return [(name, number)]
    members: Any = items_of(value)
    if is_array(value) and len(shape_of(value)) == 1:
        members = plain(value) if is_tensor(value) else np.asarray(value)
    if members is None or len(members) > _MOST_CLASSES:
        return []
    numbers = [(f"{name}[{index}]", scalar(member)) for index, member in enumerate(members)]
    return [(label, number) for label, number in numbers if number is not None]
