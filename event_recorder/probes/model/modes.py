"""The `modes` table: whether a step's models are in train or eval mode."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from event_recorder.identity import is_a, is_one_of, model_ids
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.devices import CPU, accelerators_of, rng_state_of
from event_recorder.introspect.torch.modules import is_training, parameters_in, parts_of
from event_recorder.introspect.torch.tensors import host_number, unobserved
from event_recorder.probes.emit import can_measure, emit_row
from event_recorder.probes.hooks import Probe
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel, Row
from event_recorder.stats.layers import readable

_RANDOM = (nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RNNBase)


def _is_random(layer: nn.Module) -> bool:
    own = attributes(layer)
    return is_one_of(layer, *_RANDOM) and (host_number(own.get("p", own.get("dropout"))) or 0) > 0


def _batch_counter(layer: nn.Module) -> torch.Tensor | None:
    """That of a layer which keeps running statistics."""
    return layer._buffers.get("num_batches_tracked") if is_a(layer, nn.modules.batchnorm._NormBase) else None


@unobserved
def _traces(layers: list[nn.Module], devices: list[torch.device]) -> list[object]:
    """What a forward pass in train mode changes. A step may switch modes twice, so the flags alone prove nothing."""
    counters = [counter for layer in layers if (counter := _batch_counter(layer)) is not None]
    traces: list[object] = [host_number(each) if each.is_inference() else each._version for each in counters]
    if any(map(_is_random, layers)):
        traces += map(rng_state_of, [CPU, *devices])
    return traces


class _Before(NamedTuple):
    """A model's dropout and batch-norm layers, and their traces before the step."""

    layers: list[nn.Module]
    devices: list[torch.device]
    traces: list[object]


class Modes(Probe):
    """Looks closely at the first step of each epoch, and at the step after a change of mode."""

    channel = Channel.OUTPUT
    _epoch: object = None
    _flags: Sequence[bool] = ()
    _before: list[_Before] | None = None

    def before_step(self, batch: object) -> None:
        models = self.run.models
        if models and (self.run.epoch != self._epoch or self._flags != models.training_flags()):
            self._epoch = self.run.epoch
            self._before = [_look_at(model) for _, model in models]

    def after_step(self, output: object) -> None:
        models = self.run.models
        if not models:
            return
        before, self._before = self._before, None
        flags = models.training_flags()
        if before is None:
            if flags != self._flags:
                self._epoch = None
            return
        self._flags = flags
        for (name, model), (layers, devices, traces) in zip(models, before, strict=False):
            row: Row = {"model": name, "model_id": model_ids(model), "training": is_training(model)}
            counts = {"sensitive_layers": len(layers), "training_layers": sum(map(is_training, layers))}
            if layers:
                row["acted"] = _traces(layers, devices) != traces
            _write(row | counts, layers)


@unobserved
def _write(row: Row, layers: list[nn.Module]) -> None:
    """A running mean begins at zero. Its counter tells nothing, as an average of the weights may leave that out."""
    means = (layer._buffers.get("running_mean") for layer in layers if not is_training(layer))
    mean = readable(next((mean for mean in means if mean is not None), None))
    if mean is None or not can_measure():
        write_row("modes", row)
    else:
        emit_row("modes", row, "running_mean", mean.abs().max())


def _look_at(model: nn.Module) -> _Before:
    modules = [part.module for part in parts_of(model)]
    layers = [module for module in modules if _is_random(module) or _batch_counter(module) is not None]
    devices = accelerators_of(parameters_in(model)) if layers else []
    return _Before(layers, devices, _traces(layers, devices))
