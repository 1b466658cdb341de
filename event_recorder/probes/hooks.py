"""What can take part in a run: probes, which record, and observers, which print or intervene."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from types import ModuleType
from typing import ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from event_recorder.probes.moments import Moments
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Patches
from event_recorder.schema import Channel, single_channels

P = TypeVar("P", bound="Probe")


class Incident(NamedTuple):
    kind: Literal["spike", "non-finite", "error"]
    iteration: int
    #: How far the value rose, in multiples of its usual level. Infinite for the other kinds.
    size: float


class Probe:
    """Each run of each engine gets an instance, which is called at the moments whose methods it overrides.

    A method that raises gives one warning, and training goes on. A recording can begin or end in the middle of a run,
    so any moment may be the first or the last that a probe sees.
    """

    #: It takes part while any of these is on.
    channel: ClassVar[Channel]

    def __init__(self, run: Run) -> None:
        self.run = run

    @classmethod
    def of(cls: type[P], run: Run | None) -> P | None:
        """The run's instance, for a patch that has something to tell it."""
        probe = None if run is None else run.probes.get(cls)
        return probe if isinstance(probe, cls) else None

    def run_started(self) -> None:
        """`run` was called, and has set the counters. No handler has run yet."""

    def epoch_started(self) -> None:
        """The handlers of `EPOCH_STARTED` have returned."""

    def before_step(self, batch: object) -> None:
        """The process function is about to be called."""

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        """An outermost backward pass is about to begin. `autograd.grad` of parameters does not accumulate."""

    def after_backward(self) -> None:
        """That pass has returned."""

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """An outermost step is about to begin. With a closure, its gradients are yet to be computed."""

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        """That step has returned."""

    def after_step(self, output: object) -> None:
        """The process function has returned."""

    def step_failed(self, error: BaseException | None) -> None:
        """It has raised instead, or an interruption came between `before_step` and the end of `after_step`.

        `error` is None if the engine was stopped from elsewhere, just before the step.
        """

    def fetch_failed(self) -> None:
        """The engine's iterator has raised."""

    def incident(self, incident: Incident) -> None:
        """Something is wrong with the step under way or, if its numbers were on a device, with a recent one."""

    def epoch_ended(self) -> None:
        """The handlers of `EPOCH_COMPLETED` have returned."""

    def run_completed(self) -> None:
        """The handlers of `COMPLETED` have returned."""

    def run_ended(self, outcome: str) -> None:
        """`run` is about to return or raise. `outcome` is as `action` in the `runs` table."""


class Observer:
    """A debugging aid of one recording. Unlike a probe it may change the run, and it sees all engines."""

    def run_ended(self, run: Run) -> None:
        """`run` is about to return or raise."""

    def before_event(self, run: Run, event: str) -> None:
        """An event is about to reach its handlers."""

    def after_event(self, run: Run, event: str) -> None:
        """All of an event's handlers have returned."""

    def skips(self, run: Run, handler: str, event: str) -> bool:
        """Whether to leave out a handler that is due."""
        return False

    def around_handler(self, run: Run, handler: str, event: str) -> AbstractContextManager[object]:
        return nullcontext()

    def around_step(self, run: Run) -> AbstractContextManager[object]:
        return nullcontext()

    def before_fetch(self, run: Run) -> None:
        """The engine is about to take a batch from its iterator."""

    def close(self) -> None:
        """The recording ends."""


_probes: list[type[Probe]] = []
#: These close what another moment opened, so the probe that came last goes first.
_CLOSING = ("after_", "step_failed", "epoch_ended", "run_completed", "run_ended")


def register(patches: Patches, probe: type[Probe], *, first: bool = False) -> None:
    patches.on_undo(_probes.remove, probe)
    _probes.insert(0 if first else len(_probes), probe)


def probes_in(module: ModuleType) -> list[type[Probe]]:
    defined = [kind for kind in vars(module).values() if type(kind) is type and kind.__module__ == module.__name__]
    return [kind for kind in defined if issubclass(kind, Probe) and hasattr(kind, "channel")]


@contained
def subscribe(run: Run) -> None:
    """Give a run the probes of its channels. Those that it has already keep their state."""
    wanted = [kind for kind in _probes if not run.channels.keys().isdisjoint(single_channels(kind.channel))]
    probes = {kind: run.probes.get(kind) or kind(run) for kind in wanted}
    moments = Moments()
    for name in (moment.name for moment in fields(Moments)):
        methods = [getattr(probe, name) for kind, probe in probes.items() if _overrides(kind, name)]
        setattr(moments, name, methods[::-1] if name.startswith(_CLOSING) else methods)
    run.probes, run.moments = dict(probes), moments


def _overrides(kind: type[Probe], name: str) -> bool:
    return getattr(kind, name) is not getattr(Probe, name)
