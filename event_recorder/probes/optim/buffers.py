"""The `grad_buffers` table. Values, not calls, tell whether gradients were cleared: there are many ways to do it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from event_recorder.introspect.torch.optimizers import GradientMark, gradient_mark, groups_of, parameters_of
from event_recorder.introspect.torch.tensors import gradient_of, unobserved
from event_recorder.probes.emit import emit_values
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.optim.optimizer import is_in_step
from event_recorder.probes.optim.optimizers import known_optimizer, names_of
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel
from event_recorder.stats.summary import is_not_zero

_LOOKED_AT = 65536  # values of a watched gradient
#: Without an optimizer the watched parameter has to be looked up at each pass, so only the first ones are watched.
_PASSES_BY_HAND = 64


def install(patches: Patches) -> None:
    register(patches, Buffers)


class _Look(NamedTuple):
    site: Site
    parameters: list[torch.Tensor]
    marks: list[GradientMark]
    had_gradients: list[bool | torch.Tensor]


class Buffers(Probe):
    channel = Channel.OPTIM

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._looks: list[_Look] = []
        self._passes_by_hand = 0

    @unobserved
    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        optimizers = self.run.optimizers if accumulates and not is_in_step() else []
        self._looks = [look for optimizer in optimizers if (look := _look_at(optimizer)) is not None]
        if accumulates and not self.run.optimizers and self._passes_by_hand < _PASSES_BY_HAND:
            self._passes_by_hand += 1
            self._looks = self._look_without_optimizer()

    def _look_without_optimizer(self) -> list[_Look]:
        """The step may update the weights by hand."""
        trainable = [slot for slot in self.run.models.slots().values() if slot.tensor.requires_grad]
        return [
            _look(Site("grad_buffers", {"model": slot.model, "parameter": slot.name}), [slot.tensor])
            for slot in trainable[-1:]
        ]

    @unobserved
    def after_backward(self) -> None:
        looks, self._looks = self._looks, []
        for site, parameters, marks, had_gradients in looks:
            cells: list[object] = []
            for parameter, mark, had_gradient in zip(parameters, marks, had_gradients, strict=True):
                cells += had_gradient, gradient_mark(parameter) != mark and _has_gradient(parameter)
            emit_values(site, cells)


def _look_at(optimizer: Optimizer) -> _Look | None:
    known, groups = known_optimizer(optimizer), groups_of(optimizer)
    chosen = [
        groups[group]["params"][index]
        for group, index in known.watched
        if group < len(groups) and index < len(groups[group]["params"])
    ]
    if not chosen:
        return None
    key = ("grad_buffers", *map(id, chosen))
    if key not in known.sites:
        everything = parameters_of(optimizer)
        names = dict(zip(map(id, everything), names_of(optimizer, everything), strict=True))
        known.sites[key] = Site("grad_buffers", *(names[id(parameter)] for parameter in chosen))
    return _look(known.sites[key], chosen)


def _look(site: Site, parameters: list[torch.Tensor]) -> _Look:
    return _Look(site, parameters, list(map(gradient_mark, parameters)), list(map(_has_gradient, parameters)))


def _has_gradient(parameter: torch.Tensor) -> bool | torch.Tensor:
    """Whether it has one that is not zero."""
    gradient = gradient_of(parameter)
    return gradient is not None and is_not_zero(gradient, _LOOKED_AT)
