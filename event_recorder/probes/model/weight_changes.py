"""The `weight_changes` table: how far a few steps move a sample of the weights."""

import weakref
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch.optim import Optimizer

from event_recorder.introspect.python.frames import user_location
from event_recorder.introspect.torch.optimizers import parameters_of
from event_recorder.introspect.torch.tensors import dtype_name, on_host, plain, unobserved
from event_recorder.probes.emit import emit
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.optim.optimizers import known_optimizer, names_of
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.schedule import is_milestone
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel, Row
from event_recorder.stats.blocks import every_nth
from event_recorder.stats.columns import Floats
from event_recorder.stats.device import widest
from event_recorder.stats.numbers import Numbers

_MOST_OPTIMIZERS, _MOST_PARAMETERS, _SAMPLE = 8, 8, 256


def install(patches: Patches) -> None:
    register(patches, WeightChanges)


@dataclass
class _Watched:
    optimizer: weakref.ref[Optimizer]
    steps: int = 0
    #: By position among the optimizer's parameters: the id, and a copy of the sample at the first step.
    chosen: dict[int, tuple[int, torch.Tensor]] = field(default_factory=dict)
    before: dict[int, torch.Tensor] = field(default_factory=dict)


class WeightChanges(Probe):
    channel = Channel.OPTIM

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._watched: dict[int, _Watched] = {}
        self._room = _MOST_OPTIMIZERS if run.schedule.watches_run else 0

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        watched = self._watched.get(id(optimizer))
        if watched is None or watched.optimizer() is not optimizer:
            if not self._room:
                return
            self._room -= 1
            watched = self._watched[id(optimizer)] = _Watched(weakref.ref(optimizer))
        watched.steps += 1
        if is_milestone(watched.steps):
            watched.before = _samples(watched, optimizer) or _choose(watched, optimizer)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        watched = self._watched.get(id(optimizer))
        if watched is not None and watched.before:
            before, watched.before = watched.before, {}
            _write(watched, optimizer, before, {"step": watched.steps, "location": user_location()})

    def run_ended(self, outcome: str) -> None:
        for watched in self._watched.values():
            # After an error on a device, any further call of it raises too.
            is_safe = outcome != "raised" or all(on_host(first) for _, first in watched.chosen.values())
            if is_safe and (optimizer := watched.optimizer()) is not None:
                _write(watched, optimizer, {}, {})


def _sample(parameter: torch.Tensor) -> torch.Tensor | None:
    values = plain(parameter)
    if values is None or not values.numel() or not values.is_floating_point():
        return None
    stride = -(-values.numel() // _SAMPLE) | 1  # odd, so that it does not keep to one column
    return torch.as_tensor(every_nth(values, stride)).to(widest(values), copy=True)


@unobserved
def _choose(watched: _Watched, optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """Evenly among those that have a gradient. Before a closure has run, none has."""
    parameters = parameters_of(optimizer)
    trainable = [position for position, parameter in enumerate(parameters) if parameter.requires_grad]
    candidates = [position for position in trainable if parameters[position].grad is not None] or trainable
    picks = np.linspace(0, len(candidates) - 1, min(len(candidates), _MOST_PARAMETERS)).round().astype(int)
    samples = {candidates[pick]: _sample(parameters[candidates[pick]]) for pick in picks}
    watched.chosen = {at: (id(parameters[at]), sample) for at, sample in samples.items() if sample is not None}
    return {position: first for position, (_, first) in watched.chosen.items()}


@unobserved
def _samples(watched: _Watched, optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """Of the chosen parameters that are still there, with their size and on their device."""
    parameters, found = parameters_of(optimizer), {}
    for position, (identity, first) in watched.chosen.items():
        if position < len(parameters) and id(parameters[position]) == identity:
            sample = _sample(parameters[position])
            if sample is not None and (sample.shape, sample.device) == (first.shape, first.device):
                found[position] = sample
    return found


@unobserved
def _write(watched: _Watched, optimizer: Optimizer, before: dict[int, torch.Tensor], labels: Row) -> None:
    now, parameters = _samples(watched, optimizer), parameters_of(optimizer)
    if not now:
        return
    names, numbers, rows = names_of(optimizer, parameters), Numbers(len(now), 4), []
    for index, (position, after) in enumerate(now.items()):
        name = {column: names[position][column] for column in ("model", "parameter")}
        rows.append({**known_optimizer(optimizer).labels, **name, **labels, "dtype": dtype_name(parameters[position])})
        stages = torch.stack([watched.chosen[position][1], before.get(position, after), after])
        numbers.expect(stages, partial(_place, index))
    if all(map(on_host, now.values())):
        numbers.result()
    emit(Site("weight_changes", *rows), numbers)


def _place(index: int, stages: Floats, values: Floats) -> None:
    first, before, after = stages
    sizes = np.sqrt(np.square([before, after - before, after - first]).mean(axis=1))
    values[index] = [*sizes, (after != first).mean()]
