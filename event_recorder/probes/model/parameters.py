"""The `parameters` and `layer_inputs` tables: what is trained, by which optimizer, and on what."""

import sys
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.frames import user_variables
from event_recorder.introspect.torch.autograd import MAX_NODES
from event_recorder.introspect.torch.graphs import AutogradGraph
from event_recorder.introspect.torch.models import instances
from event_recorder.introspect.torch.modules import Slot
from event_recorder.introspect.torch.optimizers import groups_of, parameters_of
from event_recorder.introspect.torch.tensors import gradient_of, is_sharded, local_part, shape_of, unobserved
from event_recorder.probes.construction import made_at
from event_recorder.probes.emit import emit, emit_values
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.model.outputs import INPUT_COLUMNS
from event_recorder.probes.optim import scheduler
from event_recorder.probes.optim.optimizers import all_optimizers, known_optimizer, names_of, slot_labels, slots_for
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.schedule import is_milestone
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel, Row
from event_recorder.stats.summary import fingerprint, measure

_FIRST_CALLS = 4
_MOST_FIRST_LAYERS = 8
#: Whether optimizers and schedulers may have been made before the patches were in place.
_some_may_be_unknown = False


def install(patches: Patches) -> None:
    global _some_may_be_unknown
    _some_may_be_unknown = "torch._dynamo" in sys.modules  # making an optimizer imports it
    register(patches, Parameters)


def _find_unknown(run: Run, graph: AutogradGraph) -> None:
    """Search the heap, which takes a tenth of a second, only if the program's variables leave something unexplained."""
    global _some_may_be_unknown
    if not _some_may_be_unknown:
        return
    variables = [value for _, value in user_variables()]
    _introduce([*variables, *run.models.optimizers])
    optimizers = all_optimizers()
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    lacks_optimizer = not held.issuperset(graph.leaves)
    # Each of torch's schedulers but `ReduceLROnPlateau` leaves this key behind.
    scheduled = [one for one in optimizers if any("initial_lr" in group for group in groups_of(one))]
    if lacks_optimizer or not all(map(scheduler.schedulers_of, scheduled)):
        _introduce(instances(Optimizer, *scheduler.BASE_CLASSES))
        _some_may_be_unknown = False


def _introduce(things: list[object]) -> None:
    for thing in things:
        if is_a(thing, Optimizer):
            known_optimizer(thing)
        elif is_one_of(thing, *scheduler.BASE_CLASSES):
            scheduler.known_scheduler(thing)


class Parameters(Probe):
    """Looks ever more rarely, so that a long run pays nothing for it.

    The graph is read before backward frees it. The rows are written afterwards, when FSDP has put its shards back.
    """

    channel = Channel.OPTIM
    _calls = 0
    _graph: AutogradGraph | None = None

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        self._calls += 1
        self._graph = None
        if self._calls <= _FIRST_CALLS or is_milestone(self._calls):
            self._read(roots)

    def after_backward(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            self._write(graph)

    def run_ended(self, outcome: str) -> None:
        if self._calls:
            self._write(None)

    @unobserved
    def _read(self, roots: Sequence[torch.Tensor]) -> None:
        graph = self._graph = AutogradGraph(roots)
        if self._calls <= _FIRST_CALLS:
            _find_unknown(self.run, graph)
        if graph.cut_short:
            self.run.note_blind_spot("autograd graph", f"only the {MAX_NODES:,} operations nearest the loss are read")
        if _any_sharded():
            slots = self.run.models.slots()
        else:
            slots = slots_for(self.run, list(graph.leaves.values()))
        for optimizer in self._find_optimizers(slots, graph):
            _choose_watched(optimizer, set(graph.leaves))
        if self._calls <= _FIRST_CALLS:
            _write_first_layers(graph, slots)
        graph.first_layers.clear()  # backward is to free their inputs

    def _find_optimizers(self, slots: dict[int, Slot], graph: AutogradGraph | None) -> list[Optimizer]:
        ours = set(slots)
        if graph is not None:
            ours.update(graph.leaves)
        earlier = set(map(id, self.run.optimizers))
        self.run.optimizers = [
            optimizer
            for optimizer in all_optimizers()
            if id(optimizer) in earlier or not ours.isdisjoint(map(id, parameters_of(optimizer)))
        ]
        return self.run.optimizers

    @unobserved
    def _write(self, graph: AutogradGraph | None) -> None:
        slots = self.run.models.slots()
        optimizers = self._find_optimizers(slots, graph)
        entries = _held(optimizers)
        held = {id(tensor) for _, tensor in entries}
        others = [*slots.values(), *_loose(graph, slots)]
        entries += [(slot_labels(s), s.tensor) for s in others if id(s.tensor) not in held and s.tensor.requires_grad]
        reached = {id(tensor) for _, tensor in entries if graph is not None and _is_reached(tensor, graph)}

        for row, tensor in entries:
            row["requires_grad"] = tensor.requires_grad
            if (slot := slots.get(id(tensor))) is not None:
                row |= {"registered": slot.registered, "training": slot.training}
            if graph is not None:
                row |= {"in_graph": id(tensor) in reached, "rectified": id(tensor) in graph.rectified}
        if entries:
            emit_values(Site("parameters", *(row for row, _ in entries)), [fingerprint(one) for _, one in entries])
        for optimizer in optimizers:
            _choose_watched(optimizer, reached)
            scheduler.note_schedulers(optimizer)


def _any_sharded() -> bool:
    """Under FSDP the graph's leaves are gathered copies of the parameters, and lie in no model for long."""
    return any(any(map(is_sharded, parameters_of(optimizer))) for optimizer in all_optimizers())


def _held(optimizers: list[Optimizer]) -> list[tuple[Row, torch.Tensor]]:
    entries = []
    for optimizer in optimizers:
        parameters = parameters_of(optimizer)
        location = made_at.get(optimizer)
        for name, parameter in zip(names_of(optimizer, parameters), parameters, strict=True):
            entries.append(({**name, "location": location}, parameter))
    return entries


def _loose(graph: AutogradGraph | None, slots: dict[int, Slot]) -> list[Slot]:
    """Parameters that the loss depends on and that are in no model."""
    if graph is None or any(is_sharded(slot.tensor) for slot in slots.values()):
        return []
    loose = [leaf for key, leaf in graph.leaves.items() if key not in slots and is_a(leaf, torch.nn.Parameter)]
    return [Slot(None, f"parameter{list(shape_of(leaf))}", leaf) for leaf in loose]


def _is_reached(parameter: torch.Tensor, graph: AutogradGraph) -> bool:
    """Where the graph cannot show a parameter, its gradient tells."""
    if id(parameter) in graph.leaves:
        return True
    if is_sharded(parameter) and not local_part(parameter).numel():  # its values lie on other ranks
        return parameter.requires_grad
    return (graph.cut_short or is_sharded(parameter)) and gradient_of(parameter) is not None


def _choose_watched(optimizer: Optimizer, reached: set[int]) -> None:
    """A small parameter from each end of the optimizer's list stands for the rest."""
    trained = [
        (size, (number, index))
        for number, group in enumerate(groups_of(optimizer))
        for index, parameter in enumerate(group["params"])
        if id(parameter) in reached and (size := local_part(parameter).numel())
    ]
    if trained:
        known_optimizer(optimizer).watched = sorted({min(trained[:2])[1], min(trained[-2:])[1]})


def _write_first_layers(graph: AutogradGraph, slots: dict[int, Slot]) -> None:
    rows, inputs = [], []
    for weight, given, is_normalised in graph.first_layers[:_MOST_FIRST_LAYERS]:
        if (slot := slots.get(id(weight))) is not None:
            name = {"model": slot.model, "parameter": slot.name}
            rows.append({**name, "shape": shape_of(given), "normalised_next": is_normalised})
            inputs.append(given)
    if rows:
        emit(Site("layer_inputs", *rows, channel=Channel.OPTIM), measure(inputs, INPUT_COLUMNS))
