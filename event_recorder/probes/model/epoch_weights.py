"""The `epoch_weights` table, which tells the epochs in which each parameter changed."""

import torch

from event_recorder.introspect.torch.optimizers import parameters_of
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.probes.emit import can_measure, emit
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.optim.optimizers import names_of
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel, Row
from event_recorder.stats.columns import FINGERPRINT, MEAN, STD
from event_recorder.stats.summary import summarise


def install(patches: Patches) -> None:
    register(patches, EpochWeights)


class EpochWeights(Probe):
    """It begins at the first backward call, since that shows the engine to be a trainer and finds its models."""

    channel = Channel.GRADS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._site: Site | None = None
        self._trains = False
        self._written_at: int | None = None

    def after_backward(self) -> None:
        if not self._trains:
            self._trains = True
            self._write()

    def epoch_ended(self) -> None:
        if self._trains:
            self._write()
            self._written_at = self.run.iteration

    def run_ended(self, outcome: str) -> None:
        """After an exception the device may not be usable."""
        if self._trains and self._written_at != self.run.iteration and outcome != "raised":
            self._write()

    @unobserved
    def _write(self) -> None:
        parameters = self._parameters()
        if not parameters or not can_measure():
            return
        rows = tuple(row for row, _ in parameters)
        if self._site is None or self._site.rows != rows:
            self._site = Site("epoch_weights", *rows)
        numbers = summarise([tensor for _, tensor in parameters], fingerprints=True)
        numbers.then.append(lambda values: values[:, [MEAN, STD, FINGERPRINT]])
        emit(self._site, numbers)

    def _parameters(self) -> list[tuple[Row, torch.Tensor]]:
        """The models', and those that only an optimizer holds."""
        found = {key: (slot.model, slot.name, slot.tensor) for key, slot in self.run.models.slots().items()}
        for optimizer in self.run.optimizers:
            held = parameters_of(optimizer)
            for names, tensor in zip(names_of(optimizer, held), held, strict=True):
                found.setdefault(id(tensor), (names["model"], names["parameter"], tensor))
        return [
            ({"model": model, "parameter": name, "requires_grad": tensor.requires_grad}, tensor)
            for model, name, tensor in found.values()
        ]
