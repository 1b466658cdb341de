"""The `backward_calls` table: the outermost backward passes, and `autograd.grad` of parameters."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import GeneratorType

import torch

from event_recorder.identity import is_a
from event_recorder.introspect.torch import autograd
from event_recorder.introspect.torch.compiler import uncompiled
from event_recorder.introspect.torch.tensors import is_tensor
from event_recorder.probes.emit import can_measure
from event_recorder.probes.moments import announce
from event_recorder.probes.run import Run
from event_recorder.runtime.lanes import Lane, local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel

_SITES = {name: Site("backward_calls", {"function": name}) for name in ("backward", "grad", "replay")}
#: The lanes that are waiting for a backward pass, by number.
waiting: dict[int, Lane] = {}


@dataclass
class Capture:
    """The training that has gone into a CUDA graph."""

    has_backward: bool = False
    optimizers: list[weakref.ref[torch.optim.Optimizer]] = field(default_factory=list)


#: That of the graph whose capture began last.
capture = Capture()


def install(patches: Patches) -> None:
    if hasattr(torch.autograd, "_engine_run_backward"):
        patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    else:  # torch 2.2
        patches.wrap(torch.autograd, "backward", _backward)
        patches.wrap(torch.autograd, "grad", _grad)
    if not autograd.TELLS_OF_HOOKS:
        patches.after(torch.autograd.graph.saved_tensors_hooks, "__enter__", _note_hooks)


def _note_hooks(result: None, hooks: object) -> None:
    autograd.hooks_were_used = True


def _run_backward(original: Original, roots: object, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    inputs = None
    if not kwargs.get("accumulate_grad", True):
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
    return _record(partial(original, roots, *args, **kwargs), roots, inputs)


def _backward(original: Original, tensors: object, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    return _record(partial(original, tensors, *args, **kwargs), tensors, None)


def _grad(original: Original, outputs: object, inputs: object, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    if is_a(inputs, GeneratorType):  # such as `model.parameters()`; torch would do the same
        inputs = tuple(inputs)
    return _record(partial(original, outputs, inputs, *args, **kwargs), outputs, inputs)


def _tensors(given: object) -> list[torch.Tensor]:
    return [item for item in (given if type(given) is tuple or type(given) is list else [given]) if is_tensor(item)]


def _is_recorded(lane: Lane) -> bool:
    """A pass inside another is not: reentrant checkpointing makes those."""
    is_nested = lane.number in waiting or torch._C._current_graph_task_id() != -1
    return Channel.OPTIM in lane.scope.channels and not is_nested


@uncompiled
def _record(differentiate: Callable[[], object], roots: object, inputs: object) -> object:
    """`inputs` are those of `autograd.grad`. Gradients of anything but parameters, as in a penalty, train nothing."""
    __tracebackhide__ = True
    lane, accumulates = local.lane, inputs is None
    trains = accumulates or any(is_a(tensor, torch.nn.Parameter) for tensor in _tensors(inputs))
    if not trains or not _is_recorded(lane):
        return differentiate()
    if not can_measure():
        capture.has_backward = True
        return differentiate()
    run = lane.scope if isinstance(lane.scope, Run) else None
    if run is not None:
        run.has_trained = True
        announce(run.moments.before_backward, _tensors(roots), accumulates)
    after = () if run is None else run.moments.after_backward
    return lane.call(_SITES["backward" if accumulates else "grad"].id, _wait_for, (lane, differentiate, after))


def _wait_for(lane: Lane, differentiate: Callable[[], object], after: Sequence[Callable[[], None]]) -> object:
    __tracebackhide__ = True
    try:
        waiting[lane.number] = lane
        result = differentiate()
    finally:
        del waiting[lane.number]
    announce(after)
    return result


def record_replay(replay: Callable[[], object]) -> object:
    """Replay a CUDA graph that holds a backward pass."""
    __tracebackhide__ = True
    return local.lane.call(_SITES["replay"].id, replay, ()) if _is_recorded(local.lane) else replay()
