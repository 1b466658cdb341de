"""The probe that inspects some steps closely, and watches all of them for NaN."""

from collections.abc import Sequence

import torch
from ignite.metrics import Loss

from event_recorder.introspect.python.objects import field
from event_recorder.introspect.python.tracing import stop_tracing
from event_recorder.introspect.torch.autograd import MAX_NODES, Node, nearest_nodes, node_of, number_of
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.model.failures import write_failed_loss
from event_recorder.probes.model.inspection import Inspection
from event_recorder.probes.model.kept_graphs import FOLLOWED_STEPS, KeptGraphs
from event_recorder.probes.model.operations import write_operations
from event_recorder.probes.model.origins import Origins
from event_recorder.probes.model.outputs import MAX_LAYERS
from event_recorder.probes.model.places import Blueprint
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.schema import Channel

#: So many backward passes of a step are looked at: a GAN has three, and L-BFGS dozens.
_MAX_PASSES = 4


def install(patches: Patches) -> None:
    register(patches, LayersProbe)
    patches.wrap(Loss, "update", _update)  # an evaluator's loss is computed after its step, by this metric


def _update(original: Original, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    probe = LayersProbe.of(current_run())
    inspection = None if probe is None else probe.inspection_for_metric()
    if inspection is None:
        return original(*args, **kwargs)
    try:
        inspection.tracer.resume()
        return original(*args, **kwargs)
    finally:
        inspection.tracer.stop()


class LayersProbe(Probe):
    channel = Channel.OUTPUT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._schedule = run.schedule
        self._origins = Origins(run)
        self._kept_graphs = KeptGraphs()
        #: Of the last inspected step's backward passes, by their number within it.
        self._blueprints: dict[int, Blueprint] = {}
        # Of the current step:
        self._inspection: Inspection | None = None
        self._was_inspected = False
        self._passes = 0
        self._used_numbers: set[int] = set()
        #: Copies of an inspected step's tokens and tables, which a `Loss` metric's targets are compared with too.
        self._model_inputs: list[torch.Tensor] = []

    def run_started(self) -> None:
        stop_tracing()  # of a step that runs this engine

    def before_step(self, batch: object) -> None:
        run = self.run
        self._passes = 0
        if self._was_inspected:
            self._model_inputs = []
            self._used_numbers = set()
        self._was_inspected = self._schedule.is_inspected
        if self._was_inspected:
            self._inspection = Inspection(run, batch, thorough=run.is_requested(), model_inputs=self._model_inputs)
            self._inspection.tracer.resume()

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        inspection = self._inspection
        self._passes += 1
        if inspection is not None:
            inspection.tracer.pause()  # checkpointing runs layers again during backward
            inspection.rows.write()
        if self._passes > _MAX_PASSES:
            return
        step = self._schedule.step_of_run
        if inspection is not None:
            self._read_graph(inspection, _nodes_of(roots))
        if step <= FOLLOWED_STEPS:
            for node in _nodes_of(roots[:1]):
                self._kept_graphs.follow(node, step)
        watch = None if inspection is None else inspection.watch
        self._origins.before_backward(roots, self._blueprints.get(self._passes), watch)

    def _read_graph(self, inspection: Inspection, roots: list[Node]) -> None:
        nodes = nearest_nodes(roots)
        self._blueprints[self._passes] = Blueprint(nodes, inspection.timeline)
        self._used_numbers.update(map(number_of, nodes))
        write_operations(nodes, inspection.timeline)
        if len(nodes) == MAX_NODES:
            self.run.note_blind_spot(
                "origin of a NaN", f"it is sought in the {MAX_NODES:,} operations nearest the loss"
            )

    def after_backward(self) -> None:
        self._origins.after_backward()
        if self._inspection is not None:
            self._inspection.tracer.resume()

    def after_step(self, output: object) -> None:
        self._origins.after_backward()  # of one that raised, if the step has caught that
        inspection = self._inspection
        if inspection is not None:
            self._end_inspection(inspection)
            step = self._schedule.step_of_run
            if self._passes and step <= FOLLOWED_STEPS:
                self._kept_graphs.write(step, inspection.timeline.places_without(self._used_numbers))

    def step_failed(self, error: BaseException | None) -> None:
        if self._inspection is not None:
            self._end_inspection(self._inspection)
        self._origins.after_backward()
        if isinstance(error, Exception):
            write_failed_loss(field(self.run.engine.state, "batch"), error)

    def _end_inspection(self, inspection: Inspection) -> None:
        inspection.tracer.stop()
        self._inspection = None
        inspection.rows.write()
        if inspection.watch is not None:
            self._origins.note_birth(inspection.watch)
        for gap in sorted(inspection.tracer.gaps):
            self.run.note_blind_spot("layers and losses", gap)
        if inspection.rows.cut_short:
            self.run.note_blind_spot("layers and losses", f"only a step's first {MAX_LAYERS:,} calls are recorded")

    def run_ended(self, outcome: str) -> None:
        """The tracer is left over only if an interruption cut `step_failed` short."""
        if self._inspection is not None:
            self._inspection.tracer.stop()
        self._inspection = None
        self._model_inputs = []

    @contained
    def inspection_for_metric(self) -> Inspection | None:
        """After an inspected step, one for the loss that a metric computes. Its layers are not written."""
        if not self._was_inspected or self._inspection is not None:
            return None
        batch = field(self.run.engine.state, "batch")
        return Inspection(self.run, batch, thorough=False, model_inputs=self._model_inputs)


def _nodes_of(roots: Sequence[torch.Tensor]) -> list[Node]:
    return [node for node in map(node_of, roots) if node is not None]
