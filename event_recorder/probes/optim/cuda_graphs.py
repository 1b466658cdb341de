"""Replays of CUDA graphs. One that was captured with a backward pass or an optimizer's step is training too."""

from functools import partial

import torch

from event_recorder.identity import ByIdentity
from event_recorder.probes.optim import backward, optimizer
from event_recorder.runtime.patching import Original, Patches

_captures: ByIdentity[backward.Capture] = ByIdentity()


def install(patches: Patches) -> None:
    patches.before(torch.cuda.CUDAGraph, "capture_begin", _note_capture)
    patches.wrap(torch.cuda.CUDAGraph, "replay", _replay)


def _note_capture(graph: object, /, *args: object, **kwargs: object) -> None:
    backward.capture = _captures.put(graph, backward.Capture())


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
