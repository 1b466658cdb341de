"""Replays of CUDA graphs. One that was captured with a backward pass or an optimizer's step is training too."""

import weakref
from dataclasses import dataclass
from functools import partial

import torch
from torch.optim import Optimizer

from event_recorder.identity import ByIdentity
from event_recorder.probes.optim import backward, optimizer
from event_recorder.runtime.patching import Original, Patches


@dataclass
class _Capture:
    passes_before: int
    has_backward: bool = False
    optimizers: tuple[weakref.ref[Optimizer], ...] = ()


_captures: ByIdentity[_Capture] = ByIdentity()


def install(patches: Patches) -> None:
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _capture_begin)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _capture_end)
    patches.wrap(torch.cuda.CUDAGraph, "replay", _replay)


def _capture_begin(original: Original, graph: object, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    optimizer.take_captured()
    _captures.put(graph, _Capture(backward.captured))
    return original(graph, *args, **kwargs)


def _capture_end(original: Original, graph: object) -> object:
    __tracebackhide__ = True
    if (capture := _captures.get(graph)) is not None:
        capture.has_backward = backward.captured > capture.passes_before
        capture.optimizers = optimizer.take_captured()
    return original(graph)


def _replay(original: Original, graph: object) -> object:
    __tracebackhide__ = True
    capture = _captures.get(graph)
    if capture is None:
        return original(graph)
    result = backward.record_replay(partial(original, graph)) if capture.has_backward else original(graph)
    for reference in capture.optimizers:
        if (stepped := reference()) is not None:
            optimizer.note_replayed(stepped)
    return result
