"""The `tensors` table: the leaves of batches and outputs."""

import math
import struct
import weakref
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from event_recorder.introspect.python.values import (
    MAX_DEPTH,
    MAX_LEAVES,
    MAX_RECORDS,
    Field,
    is_number_list,
    items_of,
    text_length,
    walk,
)
from event_recorder.introspect.torch.autograd import witness_of
from event_recorder.introspect.torch.tensors import (
    host_number,
    is_array,
    is_tensor,
    name_of_dtype,
    on_lazy_device,
    shape_of,
    unobserved,
)
from event_recorder.probes import emit
from event_recorder.probes.engine.incidents import Incidents
from event_recorder.probes.hooks import Incident, Probe
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import report
from event_recorder.runtime.rows import Pending, write_numbers, write_pending
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel
from event_recorder.stats.columns import FINGERPRINT, MIN, SPARE, SPREAD, Floats
from event_recorder.stats.numbers import Numbers, is_null
from event_recorder.stats.summary import Measurable, measure
from event_recorder.storage.journal.records import NULL

_BATCH_COLUMNS = bytes([*SPREAD, FINGERPRINT, SPARE])
_OUTPUT_COLUMNS = bytes([*SPREAD, SPARE, SPARE])
_ROW = struct.Struct("7d")
_LIVE_GRAPHS = 6
_MOST_GRAPHS = 64
_MOST_LISTED_NUMBERS = 1 << 16
#: Reading this many values takes a few tenths of a millisecond.
LARGE = 1 << 20
_CHANNELS = {"batch": Channel.DATA, "output": Channel.OUTPUT}
_LIMITS = f"only its first {MAX_LEAVES} leaves and {MAX_RECORDS:,} records, to a depth of {MAX_DEPTH}, are summarised"

#: Shape, dtype or type name, device and has_graph, as they come. They become text once, for the plan.
_Form = tuple[tuple[int, ...], object, object, bool]


class _Plan(NamedTuple):
    """What is the same for all values of one structure."""

    site: Site
    #: The rows of single numbers, of tensors with a graph, and of large tensors in main memory.
    single: list[int]
    with_graph: list[int]
    large: list[int]


@lru_cache(maxsize=256)
def _plan(source: str, paths: tuple[str, ...], forms: tuple[_Form, ...], always: bool = False) -> _Plan:
    rows, single, with_graph, large = [], [], [], []
    for row, (path, (shape, dtype, device, has_graph)) in enumerate(zip(paths, forms, strict=True)):
        labels = {"shape": tuple(shape), "dtype": name_of_dtype(dtype), "device": device and str(device)}
        rows.append({"source": source, "path": path, **labels, "has_graph": has_graph})
        if math.prod(shape) == 1:
            single.append(row)
        if has_graph:
            with_graph.append(row)
        if math.prod(shape) >= LARGE and isinstance(device, torch.device) and device.type == "cpu":
            large.append(row)
    return _Plan(Site("tensors", *rows, channel=_CHANNELS[source], always=always), single, with_graph, large)


_NUMBER_SITES: dict[str, dict[type, Site]] = {
    source: {kind: _plan(source, ("",), (((), kind.__name__, None, False),)).site for kind in (int, float)}
    for source in _CHANNELS
}


class _Values(Probe):
    source: str

    def _note(self, value: Any) -> None:
        site = _NUMBER_SITES[self.source].get(type(value))
        if site is not None and -1e300 < value < 1e300:  # a loss or an index: the commonest case, at its cheapest
            write_numbers(site, _ROW.pack(value, value, value, 0.0, 0.0, value, NULL))
        elif emit.can_measure():
            try:
                self._note_leaves(value)
            except Exception as error:
                report(f"summarising the {self.source}", error)

    @unobserved
    def _note_leaves(self, value: object, *, always: bool = False) -> None:
        found, cut_short = walk(value, self.source == "output", True)
        if cut_short:
            self.run.note_blind_spot(self.source, _LIMITS)
        if found:
            paths, leaves = zip(*found, strict=True)
            forms, items = zip(*map(self._read, leaves), strict=True)
            self._write(_plan(self.source, paths, forms, always), list(items))

    def _write(self, plan: _Plan, items: list[Any]) -> None:
        raise NotImplementedError

    def _read(self, leaf: Any) -> tuple[_Form, Measurable]:
        kind = type(leaf)
        if kind is np.ndarray:
            return (leaf.shape, leaf.dtype, "cpu", False), leaf
        if issubclass(kind, torch.Tensor):
            if on_lazy_device(leaf):
                self.run.note_blind_spot("tensors on XLA", "they have no numbers, as a read would force execution")
            shape = leaf.shape if kind is torch.Tensor and not leaf.is_nested else shape_of(leaf)
            return (shape, leaf.dtype, leaf.device, leaf.grad_fn is not None), leaf
        if kind is Field:
            return self._read_field(leaf.members)
        if is_array(leaf):
            return self._read(np.asarray(leaf))
        if (items := items_of(leaf)) is not None:
            numbers = items[:_MOST_LISTED_NUMBERS] if is_number_list(items) else None
            return ((len(items),), kind.__name__, None, False), numbers
        if (number := host_number(leaf)) is not None:
            return ((), kind.__name__, None, False), number
        length = text_length(leaf)
        return (() if length is None else (length,), kind.__name__, None, False), None

    def _read_field(self, members: Any) -> tuple[_Form, Measurable]:
        """The first member speaks for the rest. The shape gains their number, and has -1 where they differ."""
        (shape, *rest), first = self._read(members[0])
        if shape and is_array(members[0]):
            are_plain = {np.ndarray, torch.Tensor}.issuperset(map(type, members))
            shapes = set(map(attrgetter("shape"), members) if are_plain else map(shape_of, filter(is_array, members)))
            if len(shapes) > 1:
                shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False))
        elif shape:  # texts or lists
            shape = (-1,)
        return ((len(members), *shape), *rest), None if first is None else members  # type: ignore[return-value]


def _measure(plan: _Plan, items: list[Any], columns: bytes) -> Numbers:
    """A single number has no spread, even if it is NaN, and is its own fingerprint."""
    numbers = measure(items, columns)
    for row in plan.single:
        if (value := host_number(items[row])) is not None:
            finite = math.isfinite(value)
            cells = value, value, value, 0, not finite, value if finite else 0, NULL
            _ROW.pack_into(numbers.cells, row * _ROW.size, *cells)
    return numbers


class _Held(NamedTuple):
    """The large tensors of the batch under way, by row, and their versions before the step."""

    tensors: dict[int, torch.Tensor]
    versions: list[int]
    #: The batch's rows, if they wait for these tensors' numbers.
    waiting: tuple[Pending, Numbers] | None


class Batches(_Values):
    """An accelerator would idle while a large batch is read, so that waits until it has been given its work.

    The values must then still be the batch's. So only a step that has been seen to leave them alone is waited for.
    """

    channel = Channel.DATA
    source = "batch"
    _is_noted = True
    _held: _Held | None = None
    _step_changes_batch: bool | None = None

    def before_step(self, batch: object) -> None:
        # On a device, an incident shows only when its batch is gone.
        is_wanted = self.run.schedule.is_detailed or emit.has_used_device
        self._is_noted = is_wanted and self.run.samples(Channel.DATA)
        if self._is_noted and batch is not None:
            self._note(batch)

    def incident(self, incident: Incident) -> None:
        """The batch is read as the step has left it."""
        is_under_way = self.run.doing == "step" and incident.iteration == self.run.iteration
        if is_under_way and not self._is_noted and self.run.engine.state.batch is not None:
            self._is_noted = True
            self._note_leaves(self.run.engine.state.batch, always=True)

    def after_backward(self) -> None:
        if self._held is not None:
            self._finish(self._held)

    def after_step(self, output: object) -> None:
        if self._held is not None:
            self._finish(self._held)

    def step_failed(self, error: BaseException | None) -> None:
        self.after_step(None)

    def _write(self, plan: _Plan, items: list[Any]) -> None:
        if plan.large and emit.has_used_device and not emit.is_printing():
            tensors = {row: items[row] for row in plan.large if is_tensor(items[row]) and not items[row].is_inference()}
            self._held = _Held(tensors, [tensor._version for tensor in tensors.values()], None)
            if tensors and self._step_changes_batch is False:
                others = [None if row in tensors else item for row, item in enumerate(items)]
                waiting = write_pending(plan.site), _measure(plan, others, _BATCH_COLUMNS)
                self._held = self._held._replace(waiting=waiting)
                return
        emit.emit(plan.site, _measure(plan, items, _BATCH_COLUMNS))

    @unobserved
    def _finish(self, held: _Held) -> None:
        self._held = None
        has_changed = held.versions != [tensor._version for tensor in held.tensors.values()]
        self._step_changes_batch = self._step_changes_batch or has_changed
        if held.waiting is not None:
            pending, numbers = held.waiting
            if not has_changed and emit.can_measure():
                late = measure(list(held.tensors.values()), _BATCH_COLUMNS)
                numbers.put_from(list(held.tensors), late, slice(None))
            emit.fill(pending.fill, numbers)


class Outputs(_Values):
    channel = Channel.OUTPUT
    source = "output"

    def after_step(self, output: object) -> None:
        """Where a step has no loss, its output is all that tells how it went."""
        is_wanted = self.run.schedule.is_detailed or not self.run.has_trained
        if output is not None and is_wanted and self.run.samples(Channel.OUTPUT):
            self._note(output)

    def _write(self, plan: _Plan, items: list[Any]) -> None:
        numbers = _measure(plan, items, _OUTPUT_COLUMNS)
        for row in plan.with_graph:
            output = items[row] if is_tensor(items[row]) else items[row][0]  # a field's first member
            numbers.put((row, _LIVE_GRAPHS), _count_live_graphs(self.run, plan.site.rows[row]["path"], output))
        numbers.when_complete(partial(self._look_for_nan, self.run.iteration))
        emit.emit(plan.site, numbers)

    def _look_for_nan(self, iteration: object, values: Floats) -> None:
        """Infinity does not count: masked scores are meant to hold it."""
        minima = values[:, _OUTPUT_COLUMNS.index(MIN)]
        incidents = Incidents.of(self.run)
        if incidents is not None and type(iteration) is int and (np.isnan(minima) & ~is_null(minima)).any():
            incidents.note_nonfinite(iteration, "output", math.nan)


def _count_live_graphs(run: Run, path: str, output: torch.Tensor) -> int:
    """Whether something keeps outputs' graphs cannot be told from the tensors, which a sum does not keep."""
    graphs = run.history.graphs
    alive = graphs.setdefault(path, weakref.WeakSet()) if len(graphs) < MAX_LEAVES else graphs.get(path)
    if alive is None or output.grad_fn is None:
        return 0
    count = len(alive)
    if count < _MOST_GRAPHS:
        alive.add(witness_of(output.grad_fn))
    return count
