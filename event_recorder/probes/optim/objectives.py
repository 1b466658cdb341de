"""The `objectives` table: the number that each backward pass starts from. That is the loss, whatever it is called."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch

from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.torch.tensors import scalar
from event_recorder.probes.emit import emit_values, when_on_host
from event_recorder.probes.engine.incidents import Incidents
from event_recorder.probes.hooks import Probe
from event_recorder.probes.optim.optimizer import current_scale
from event_recorder.probes.run import Run
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel


class Objectives(Probe):
    channel = Channel.OPTIM

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sites: dict[str | None, Site] = {}

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        if len(roots) != 1 or (value := scalar(roots[0])) is None:
            return
        location = user_location()
        site = self._sites.get(location)
        if site is None:
            site = self._sites[location] = Site("objectives", {"location": location})
        emit_values(site, [value])
        if (incidents := Incidents.of(self.run)) is not None and type(self.run.iteration) is int:
            # Until a scaler's first step its scale is not known, so those losses have a range of their own.
            scale = current_scale()
            note = partial(_note_loss, incidents, self.run.iteration, (site.id, scale is None))
            when_on_host([value, 1.0 if scale is None else scale], note)


def _note_loss(incidents: Incidents, iteration: int, source: Hashable, scaled: float, scale: float) -> None:
    incidents.note(iteration, "loss", source, scaled / (scale or 1))
