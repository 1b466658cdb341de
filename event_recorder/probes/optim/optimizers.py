"""What is known of each optimizer between its steps."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from time import monotonic

import torch
from torch.optim import Optimizer

from event_recorder.identity import ByIdentity, is_a, optimizer_ids
from event_recorder.introspect.torch.models import Models
from event_recorder.introspect.torch.modules import Slot
from event_recorder.introspect.torch.optimizers import groups_of, innermost
from event_recorder.introspect.torch.tensors import is_sharded
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.stream import Site
from event_recorder.schema import Row

_MOST_HEAP_SEARCHES = 2  # for each run


@dataclass
class KnownOptimizer:
    #: `optimizer` and `optimizer_id`.
    labels: Row
    #: Ids, not weak references: those would break `torch.utils.swap_tensors`.
    parameter_ids: list[int] = field(default_factory=list)
    names: list[Row] = field(default_factory=list)
    #: Forgotten when its parameters change.
    sites: dict[Hashable, Site] = field(default_factory=dict)
    #: The parameters whose gradients are watched across backward calls, as group and index.
    watched: list[tuple[int, int]] = field(default_factory=list)


class HeapBudget:
    """A search of the heap takes a tenth of a second, and a script may make thousands of optimizers."""

    _FREE, _PAUSE_S = 4, 10.0

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._spent, self._last = 0, 0.0

    def allows(self) -> bool:
        if self._spent >= self._FREE and monotonic() - self._last < self._PAUSE_S:
            return False
        self._spent, self._last = self._spent + 1, monotonic()
        return True


heap_budget = HeapBudget()
_known: ByIdentity[KnownOptimizer] = ByIdentity()


def known_optimizer(optimizer: object) -> KnownOptimizer:
    """A wrapper, such as accelerate's, counts as the optimizer that does its work."""
    known = _known.get(optimizer)
    if known is None:
        optimizer = innermost(optimizer)
        labels = {"optimizer": type(optimizer).__name__, "optimizer_id": optimizer_ids(optimizer)}
        known = _known.get(optimizer) or _known.put(optimizer, KnownOptimizer(labels))
    return known


def all_optimizers() -> list[Optimizer]:
    things = [thing for thing, _ in _known.items() if innermost(thing) is thing]
    return [thing for thing in things if is_a(thing, Optimizer)]


def slots_for(run: Run | None, tensors: Sequence[torch.Tensor]) -> dict[int, Slot]:
    """The models' parameters by id, after a search for further models if some of these tensors are in none."""
    models = run.models if run is not None else Models()
    wanted = {id(tensor) for tensor in tensors if is_a(tensor, torch.nn.Parameter)}
    slots = models.slots()
    if wanted - slots.keys():
        models.search_stack(wanted - slots.keys())
        slots = models.slots()
    if wanted - slots.keys() and (run is None or run.heap_searches < _MOST_HEAP_SEARCHES) and heap_budget.allows():
        if run is not None:
            run.heap_searches += 1
        models.search_heap(wanted - slots.keys())
        slots = models.slots()
    return slots


def names_of(optimizer: Optimizer, parameters: list[torch.Tensor]) -> list[Row]:
    """The columns that say which parameter each one is. One that is in no model is named by its position."""
    known, ids = known_optimizer(optimizer), list(map(id, parameters))
    if ids != known.parameter_ids:
        slots = slots_for(current_run(), parameters)
        names = []
        for number, group in enumerate(groups_of(optimizer)):
            for index, parameter in enumerate(group["params"]):
                slot = slots.get(id(parameter)) or Slot(None, f"group{number}.{index}", parameter)
                names.append(known.labels | slot_labels(slot))
        known.names, known.sites, known.parameter_ids = names, {}, ids
    return known.names


def slot_labels(slot: Slot) -> Row:
    return {"model": slot.model, "parameter": slot.name, "sharded": is_sharded(slot.tensor)}
