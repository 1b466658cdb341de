"""The `weights` table: in which epochs each parameter changed, and how far a few steps move some of them."""

from functools import partial

import numpy as np
import torch
from torch.optim import Optimizer

from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.torch.models import Models, models_of_handlers
from event_recorder.introspect.torch.optimizers import parameters_of
from event_recorder.introspect.torch.tensors import dtype_name, on_host, unobserved
from event_recorder.probes.emit import can_measure, emit
from event_recorder.probes.hooks import Probe
from event_recorder.probes.optim.optimizers import known_optimizer, names_of
from event_recorder.probes.run import Run
from event_recorder.runtime.schedule import is_milestone
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel, Row
from event_recorder.stats.columns import FINGERPRINT, MEAN, SPARE, STD, Floats
from event_recorder.stats.numbers import Numbers
from event_recorder.stats.summary import measure
from event_recorder.stats.weights import sample_of

_MOST_OPTIMIZERS = 8
_MOST_PARAMETERS = 8
_COLUMNS = bytes([MEAN, STD, FINGERPRINT, SPARE, SPARE, SPARE])


class Weights(Probe):
    """It begins at the first backward call, since that shows the engine to be a trainer and finds its models."""

    channel = Channel.GRADS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._site: Site | None = None
        self._trains = False
        self._written_at: int | None = None
        #: Those that the step does not use, such as an average of the weights.
        self._other_models = Models()
        #: By the id of the optimizer.
        self._steps: dict[int, int] = {}
        #: Samples from before the step that is under way, by position among its optimizer's parameters.
        self._before: dict[int, torch.Tensor] = {}

    def after_backward(self) -> None:
        if not self._trains:
            self._trains = True
            if self.run.schedule.watches_run:
                self._other_models = models_of_handlers(self.run.engine, self.run.models)
            self._write_all("start")

    def epoch_ended(self) -> None:
        if self._trains:
            self._write_all("epoch")
            self._written_at = self.run.iteration

    def run_ended(self, outcome: str) -> None:
        if outcome != "raised" and self._written_at != self.run.iteration:  # a device may be unusable after an error
            self.epoch_ended()

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        key = id(optimizer)
        if key in self._steps or (self.run.schedule.watches_run and len(self._steps) < _MOST_OPTIMIZERS):
            self._steps[key] = self._steps.get(key, 0) + 1
            self._before = _samples(optimizer) if is_milestone(self._steps[key]) else {}

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._before:
            before, self._before = self._before, {}
            _write_step(optimizer, before)

    @unobserved
    def _write_all(self, moment: str) -> None:
        parameters = self._parameters()
        if not parameters or not can_measure():
            return
        rows = tuple(row | {"moment": moment, "requires_grad": tensor.requires_grad} for row, tensor in parameters)
        if self._site is None or self._site.rows != rows:
            self._site = Site("weights", *rows)
        emit(self._site, measure([tensor for _, tensor in parameters], _COLUMNS))

    def _parameters(self) -> list[tuple[Row, torch.Tensor]]:
        """Those of the step's models, those that only an optimizer holds, and those of the other models."""
        found = {key: (slot.model, slot.name, slot.tensor) for key, slot in self.run.models.slots().items()}
        for optimizer in self.run.optimizers:
            held = parameters_of(optimizer)
            for names, tensor in zip(names_of(optimizer, held), held, strict=True):
                found.setdefault(id(tensor), (names["model"], names["parameter"], tensor))
        in_step = set(found)
        for key, slot in self._other_models.slots().items():
            found.setdefault(key, (slot.model, slot.name, slot.tensor))
        return [
            ({"model": model, "parameter": name, "in_step": key in in_step}, tensor)
            for key, (model, name, tensor) in found.items()
        ]


@unobserved
def _samples(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """Parameters are chosen evenly among those that have a gradient. Before a closure has run, none has."""
    parameters = parameters_of(optimizer)
    trainable = [position for position, parameter in enumerate(parameters) if parameter.requires_grad]
    candidates = [position for position in trainable if parameters[position].grad is not None] or trainable
    picks = np.linspace(0, len(candidates) - 1, min(len(candidates), _MOST_PARAMETERS)).round().astype(int)
    samples = {candidates[pick]: sample_of(parameters[candidates[pick]]) for pick in picks}
    return {position: sample for position, sample in samples.items() if sample is not None}


@unobserved
def _write_step(optimizer: Optimizer, before: dict[int, torch.Tensor]) -> None:
    parameters = parameters_of(optimizer)
    names = names_of(optimizer, parameters)
    step = {"moment": "step", "location": user_location(), **known_optimizer(optimizer).labels}
    numbers = Numbers(len(before), len(_COLUMNS))
    rows = []
    for index, (position, old) in enumerate(before.items()):
        name = {column: names[position][column] for column in ("model", "parameter")}
        rows.append(step | name | {"dtype": dtype_name(parameters[position])})
        new = sample_of(parameters[position])
        if new is not None and (new.shape, new.device) == (old.shape, old.device):
            numbers.expect(torch.stack([old, new]), partial(_place_change, index))
    if all(map(on_host, before.values())):
        numbers.result()
    emit(Site("weights", *rows), numbers)


def _place_change(index: int, stages: Floats, values: Floats) -> None:
    old, new = stages
    weight_rms, update_rms = np.sqrt(np.square([old, new - old]).mean(axis=1))
    values[index, 3:] = [weight_rms, update_rms, (new != old).mean()]
