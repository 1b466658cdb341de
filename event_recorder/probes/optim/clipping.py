"""The gradient norm that torch clipped, kept for the row of the optimizer step that follows."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from event_recorder.introspect.torch.tensors import is_tensor, scalar
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Patches
from event_recorder.schema import Channel

_MOST_KEPT = 8

Norm = float | torch.Tensor | None


class Clip(NamedTuple):
    norm: Norm = None
    limit: Norm = None


class _Clipped(threading.local):
    #: Total norms, each with the ids of those of its parameters that have not been stepped since.
    norms: tuple[tuple[Clip, set[int]], ...] = ()


_clipped = _Clipped()


def install(patches: Patches) -> None:
    register(patches, Clipping)
    clip_grad = torch.nn.utils.clip_grad
    if hasattr(clip_grad, "_clip_grads_with_norm_"):  # which `clip_grad_norm_` calls too
        patches.before(clip_grad, "_clip_grads_with_norm_", _note_clipped)
    else:
        patches.after(clip_grad, "clip_grad_norm_", _note_returned)


class Clipping(Probe):
    channel = Channel.OPTIM

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        _clipped.norms = ()


def _note_returned(total_norm: object, parameters: object, max_norm: object, *args: object, **kwargs: object) -> None:
    _note_clipped(parameters, max_norm, total_norm)


def _note_clipped(parameters: object, max_norm: object, total_norm: object, *args: object, **kwargs: object) -> None:
    if Channel.OPTIM not in local.lane.scope.channels:
        return
    if type(parameters) is list or type(parameters) is tuple:
        ids = set(map(id, parameters))
    else:  # an iterator is torch's to read, and then the norm counts for the next step whatever it holds
        ids = {id(parameters)} if is_tensor(parameters) else set()
    _clipped.norms = (*_clipped.norms[1 - _MOST_KEPT :], (Clip(scalar(total_norm), scalar(max_norm)), ids))


def take_norms(groups: Iterable[list[torch.Tensor]]) -> list[Clip] | None:
    """For each group of parameters, their total norm before clipping and its limit. None if nothing was clipped."""
    if not _clipped.norms:
        return None
    norms, _clipped.norms = _clipped.norms, ()
    members = [set(map(id, parameters)) for parameters in groups]
    found = [next((norm for norm, ids in reversed(norms) if not ids or ids & own), Clip()) for own in members]
    _clipped.norms = tuple((norm, rest) for norm, ids in norms if (rest := ids.difference(*members)))
    return found
