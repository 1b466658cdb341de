"""The `objectives` table: the number that each backward pass starts from. That is the loss, whatever it is called."""

from collections.abc import Sequence

import torch

from event_recorder.introspect.python.frames import location_text, user_line
from event_recorder.introspect.torch.tensors import scalar
from event_recorder.probes.emit import emit_values
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel


def install(patches: Patches) -> None:
    register(patches, Objectives)


class Objectives(Probe):
    channel = Channel.OPTIM

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sites: dict[tuple[str, int] | None, Site] = {}

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        if len(roots) != 1 or not self.run.is_due(Channel.OPTIM) or (value := scalar(roots[0])) is None:
            return
        line = user_line()
        site = self._sites.get(line)
        if site is None:
            site = self._sites[line] = Site("objectives", {"location": line and location_text(*line)})
        emit_values(site, [value])
