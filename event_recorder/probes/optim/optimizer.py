"""The `optimizer_steps` table, from torch's global step hooks."""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from event_recorder.introspect.ignite.checkpoints import ROLES
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.compiler import uncompiled
from event_recorder.introspect.torch.optimizers import (
    GradientMark,
    gradient_mark,
    groups_of,
    innermost,
    parameters_of,
    steps_under_way,
)
from event_recorder.introspect.torch.tensors import scalar, unobserved
from event_recorder.probes.construction import note_made
from event_recorder.probes.emit import can_measure, emit, emit_values, when_on_host
from event_recorder.probes.engine.incidents import Incidents
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.moments import announce
from event_recorder.probes.optim import backward, clipping, gradients
from event_recorder.probes.optim.optimizers import heap_budget, known_optimizer
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import Lane, local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel
from event_recorder.storage.journal.records import NULL

_NOT_CLIPPED = clipping.Clip(NULL, NULL)


@dataclass
class _Step:
    """The outermost step under way. `super().step()` and wrappers such as ZeRO fire the hooks again inside it."""

    optimizer: weakref.ref[Optimizer]
    #: The lane that its rows go to.
    lane: Lane
    inner_steps: int = 0
    weights: gradients.Weights | None = None
    #: With a closure, the gradients that a step starts from exist only after its first call.
    awaits_gradients: bool = False
    measured: gradients.Measured | None = None
    marks: list[GradientMark] = field(default_factory=list)


class _Thread(threading.local):
    step: _Step | None = None
    steps_begun = 0
    #: That of the `GradScaler` whose `step` is running.
    scale: torch.Tensor | None = None
    #: The one that last stepped an optimizer.
    scaler: weakref.ref[object] | None = None


_thread = _Thread()


def install(patches: Patches) -> None:
    heap_budget.reset()
    register(patches, Closures)
    patches.after(Optimizer, "__init__", _note_made)
    patches.wrap(ROLES["scaler"][0], "step", _scaler_step)
    # Making an optimizer imports the compiler, so the hooks are in place before any can step.
    patches.when_imported("torch._dynamo", partial(_install_hooks, patches))


def _install_hooks(patches: Patches) -> None:
    disable = sys.modules["torch._dynamo"].disable
    patches.on_undo(register_optimizer_step_pre_hook(disable(_before_step)).remove)
    patches.on_undo(register_optimizer_step_post_hook(disable(_after_step)).remove)


def is_in_step() -> bool:
    """Whether this thread is inside an optimizer's step, as a closure is."""
    if _thread.step is not None and not steps_under_way():  # it raised, and never reached its post-hook
        _thread.step = None
    return _thread.step is not None


def current_scale() -> torch.Tensor | None:
    """That by which a `GradScaler` multiplies the loss, if one is in use."""
    return None if _thread.scaler is None else attributes(_thread.scaler()).get("_scale")


def _note_made(result: None, optimizer: Optimizer, /, *args: object, **kwargs: object) -> None:
    note_made(result, optimizer)
    known_optimizer(optimizer)


def _scaler_step(original: Original, scaler: object, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    try:
        begun = _before_scaled_step(scaler)
        result = original(scaler, optimizer, *args, **kwargs)
        _after_scaled_step(optimizer, begun)
    finally:
        _thread.scale = None
    return result


@uncompiled
def _before_scaled_step(scaler: object) -> int:
    _thread.scale = attributes(scaler).get("_scale")
    _thread.scaler = weakref.ref(scaler)
    return _thread.steps_begun


@uncompiled
@contained
def _after_scaled_step(optimizer: Optimizer, begun: int) -> None:
    """No hook fires for a step that the scaler leaves out, unless the optimizer is fused."""
    if _thread.steps_begun == begun and _thread.scale is not None:
        _write_step(innermost(optimizer), skipped=True)


@contained
def _before_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if _thread.step is not None and steps_under_way() > 1:
        _thread.step.inner_steps += 1
        return
    _thread.step, _thread.steps_begun = None, _thread.steps_begun + 1
    optimizer = innermost(optimizer)
    lane = _lane_for(optimizer)
    if not lane.scope.channels:
        return
    if not can_measure():
        backward.capture.optimizers.append(weakref.ref(optimizer))
        return
    step = _thread.step = _Step(weakref.ref(optimizer), lane)
    has_closure = any(map(callable, args[1:])) or callable(kwargs.get("closure"))
    lane.lend(partial(_begin, step, optimizer, has_closure))


@contained
def _after_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    step = _thread.step
    if step is not None and step.inner_steps:
        step.inner_steps -= 1
    elif step is not None:
        _thread.step = None
        if (working := step.optimizer()) is not None:
            step.lane.lend(partial(_end, step, working))


def _lane_for(optimizer: Optimizer) -> Lane:
    """A step that is fused into backward runs on autograd's own thread, and belongs to the run that waits for it."""
    own = local.lane
    for lane in list(backward.waiting.values()) if own.scope.engine is None else ():
        if isinstance(lane.scope, Run) and any(optimizer is held for held in lane.scope.optimizers):
            return lane
    return own


def _begin(step: _Step, optimizer: Optimizer, has_closure: bool) -> None:
    scope, run = local.lane.scope, current_run()
    if run is not None and run.watch is not None:
        run.watch.add_optimizer(optimizer)
    norm_before_clip = _write_step(optimizer, skipped=attributes(optimizer).get("found_inf", False))
    if scope.samples(Channel.UPDATES):
        step.weights = gradients.copy_weights(optimizer)
    if scope.samples(Channel.GRADS):
        step.awaits_gradients = has_closure
        if not has_closure:
            _write_gradients(gradients.measure_gradients(optimizer), norm_before_clip)
    if run is not None:
        announce(run.moments.before_optimizer_step, optimizer)


def _end(step: _Step, optimizer: Optimizer) -> None:
    if step.awaits_gradients:
        is_current = step.measured is not None and not _was_clipped(optimizer)
        _write_gradients(step.measured if is_current else gradients.measure_gradients(optimizer))
    if step.weights is not None:
        gradients.note_updates(optimizer, step.weights)
    if (run := current_run()) is not None:
        announce(run.moments.after_optimizer_step, optimizer)


def _was_clipped(optimizer: Optimizer) -> bool:
    """Whether a closure that was called once went on to clip its gradients."""
    return clipping.take_norms(group["params"] for group in groups_of(optimizer)) is not None


class Closures(Probe):
    """Finds the gradients of a closure's first call. Wrapping the closure would hand the optimizer another object."""

    channel = Channel.GRADS

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        if (awaiting := _awaiting_gradients()) is not None:
            step, optimizer = awaiting
            if step.measured is not None and step.marks != _marks(optimizer):  # cleared, for the next call
                step.awaits_gradients = False
                _write_gradients(step.measured)

    def after_backward(self) -> None:
        if (awaiting := _awaiting_gradients()) is not None:
            step, optimizer = awaiting
            step.measured, step.marks = gradients.measure_gradients(optimizer), _marks(optimizer)


def _awaiting_gradients() -> tuple[_Step, Optimizer] | None:
    step = _thread.step
    if step is None or not step.awaits_gradients or not is_in_step() or (optimizer := step.optimizer()) is None:
        return None
    return step, optimizer


@unobserved
def _marks(optimizer: Optimizer) -> list[GradientMark]:
    return [gradient_mark(parameter) for parameter in parameters_of(optimizer)]


def _write_gradients(measured: gradients.Measured | None, norm_before_clip: clipping.Norm = None) -> None:
    if measured is None:
        return
    run = current_run()
    if run is not None and (incidents := Incidents.of(run)) is not None and type(run.iteration) is int:
        note = partial(incidents.note, run.iteration, "gradient norm", measured.site.id)
        if norm_before_clip is None:
            gradients.with_total_norm(measured.numbers, note)
        else:
            when_on_host([norm_before_clip], note if _thread.scale is None else partial(_unless_overflowed, note))
    emit(*measured)


def _unless_overflowed(note: Callable[[float], None], norm: float) -> None:
    """A scaler lets gradients overflow now and then, and skips those steps."""
    if math.isfinite(norm):
        note(norm)


@contained
def note_replayed(optimizer: Optimizer) -> None:
    """A step inside a CUDA graph fires no hook, but its gradients are still there afterwards."""
    _write_step(optimizer, skipped=False)
    if local.lane.scope.samples(Channel.GRADS):
        _write_gradients(gradients.measure_gradients(optimizer))


def _write_step(optimizer: Optimizer, skipped: bool | torch.Tensor) -> clipping.Norm:
    """Returns the gradient norm before clipping, if torch has clipped it."""
    known, groups = known_optimizer(optimizer), groups_of(optimizer)
    if Channel.OPTIM not in local.lane.scope.channels or not groups:
        return None
    key = ("optimizer_steps", len(groups))
    if key not in known.sites:
        known.sites[key] = Site("optimizer_steps", *({**known.labels, "group": index} for index in range(len(groups))))
    clips = clipping.take_norms(group["params"] for group in groups) or [_NOT_CLIPPED] * len(groups)
    scale = NULL if _thread.scale is None else _thread.scale
    cells: list[object] = []
    for group, (norm_before_clip, max_norm) in zip(groups, clips, strict=True):
        cells += scalar(group.get("lr")), skipped, norm_before_clip, scale, max_norm
    emit_values(known.sites[key], cells)
    return None if clips[0] is _NOT_CLIPPED else clips[0].norm
