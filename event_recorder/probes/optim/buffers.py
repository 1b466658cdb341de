"""The `grad_buffers` table. Values, not calls, tell whether gradients were cleared: there are many ways to do it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from event_recorder.introspect.torch.optimizers import GradientMark, gradient_mark, groups_of, parameters_of
from event_recorder.introspect.torch.tensors import gradient_of, unobserved
from event_recorder.probes.emit import emit_values
from event_recorder.probes.hooks import Probe
from event_recorder.probes.optim.optimizer import is_in_step
from event_recorder.probes.optim.optimizers import known_optimizer, names_of
from event_recorder.probes.run import Run
from event_recorder.runtime.schedule import FIRST_STEPS
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel
from event_recorder.stats.summary import is_not_zero

_LOOKED_AT = 65536  # values of a watched gradient
_MOST_OPTIMIZERS = 64


class _Look(NamedTuple):
    site: Site
    parameters: list[torch.Tensor]
    marks: list[GradientMark]
    had_gradients: list[bool | torch.Tensor]


class Buffers(Probe):
    """An optimizer is watched from one of its steps to the next, as a part of an accumulation would mislead."""

    channel = Channel.OPTIM

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._looks: list[_Look] = []
        #: The ids of the optimizers that are not watched until their next step.
        self._resting: set[int] = set()
        #: By id, the schedule's count of steps at each one's latest step.
        self._stepped_at: dict[int, int] = {}
        self._detailed_at = 0

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        schedule = self.run.schedule
        if schedule.is_detailed:
            self._detailed_at = schedule.steps
        elif len(self._resting) >= len(self.run.optimizer_references):
            return
        if accumulates and not is_in_step():
            self._looks = self._look()

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        key = id(optimizer)
        if self.run.schedule.is_detailed or self._detailed_at > self._stepped_at.get(key, 0):
            self._resting.discard(key)
        elif any(reference() is optimizer for reference in self.run.optimizer_references):
            self._resting.add(key)
        if len(self._stepped_at) > _MOST_OPTIMIZERS:
            self._stepped_at.clear()
        self._stepped_at[key] = self.run.schedule.steps

    @unobserved
    def _look(self) -> list[_Look]:
        optimizers = self.run.optimizers
        if not optimizers and self.run.schedule.step_of_run <= FIRST_STEPS:
            return self._look_without_optimizer()
        looks = (_look_at(optimizer) for optimizer in optimizers if id(optimizer) not in self._resting)
        return [look for look in looks if look is not None]

    def _look_without_optimizer(self) -> list[_Look]:
        """The step may update the weights by hand. This walks the models, so it is done only in the first steps."""
        trainable = [slot for slot in self.run.models.slots().values() if slot.tensor.requires_grad]
        return [
            _look(Site("grad_buffers", {"model": slot.model, "parameter": slot.name}), [slot.tensor])
            for slot in trainable[-1:]
        ]

    def after_backward(self) -> None:
        if self._looks:
            self._write()

    @unobserved
    def _write(self) -> None:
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
