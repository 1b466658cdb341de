"""The `snapshots` table, and the moments at which the context is looked at."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import nn

from event_recorder.identity import model_ids
from event_recorder.introspect.torch import progress
from event_recorder.introspect.torch.devices import accelerators_of
from event_recorder.introspect.torch.modules import parameters_in, weights_of
from event_recorder.introspect.torch.optimizers import innermost, parameters_of
from event_recorder.introspect.torch.randomness import generators
from event_recorder.probes.checkpoints.loads import note_use, was_loaded
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.optim.optimizers import all_optimizers, known_optimizer
from event_recorder.probes.optim.scheduler import known_scheduler, schedulers_of
from event_recorder.probes.process import facts
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel, Row
from event_recorder.stats.weights import weights_fingerprint


def install(patches: Patches) -> None:
    register(patches, Context)


class Context(Probe):
    channel = Channel.EVENTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        #: Its start and its end are looked at too.
        self._is_framed = False

    def run_started(self) -> None:
        self._is_framed = self.run.outermost is None and (self.run.schedule.watches_run or not facts.is_told())
        if self._is_framed:
            facts.tell_code()
            facts.tell_environment()
            self._take("run_start")

    def epoch_started(self) -> None:
        if self.run.schedule.watches_epoch:
            self._take("epoch_start")

    def run_ended(self, outcome: str) -> None:
        if self._is_framed:
            facts.tell_code()
            # After an error on a device, any further call of it raises too.
            if outcome != "raised" or not _accelerators(self.run):
                self._take("run_end")

    def _take(self, moment: str) -> None:
        run = self.run
        if Channel.STATE not in run.channels:
            return
        optimizers = _optimizers(run)
        schedulers = progress.outermost(schedulers_of(optimizers))
        rows = [*(_model_row(name, model) for name, model in run.models), *_generator_rows(run)]
        for row in [*rows, *map(_optimizer_row, optimizers), *map(_scheduler_row, schedulers)]:
            write_row("snapshots", {"moment": moment, **row})
        if moment == "epoch_start":
            for optimizer in optimizers:
                name, number = known_optimizer(optimizer).labels.values()
                facts.tell(("optimizer", name, number), progress.optimizer_settings(optimizer))
            for scheduler in schedulers:
                name, number = known_scheduler(scheduler).labels.values()
                facts.tell(("scheduler", name, number), progress.scheduler_settings(scheduler))


def _optimizers(run: Run) -> list[object]:
    """Those that the step can reach. Failing that, in an outermost run, those of its models."""
    reachable = [innermost(optimizer) for reference in run.models.optimizers if (optimizer := reference()) is not None]
    if reachable or run.outermost is not None:
        return list({id(optimizer): optimizer for optimizer in reachable}.values())
    own = {id(parameter) for _, model in run.models for parameter in parameters_in(model)}
    return [optimizer for optimizer in all_optimizers() if not own.isdisjoint(map(id, parameters_of(optimizer)))]


def _accelerators(run: Run) -> list[torch.device]:
    return accelerators_of(tensor for _, model in run.models for _, tensor in islice(weights_of(model), 1))


def _model_row(name: str, model: nn.Module) -> Row:
    note_use(model)
    return {
        "kind": "weights",
        "subject": name,
        "subject_id": model_ids(model),
        "fingerprint": weights_fingerprint(tensor for _, tensor in weights_of(model)),
        "loaded": was_loaded(model),
    }


def _generator_rows(run: Run) -> Iterator[Row]:
    for name, fingerprint, has_drawn in generators(_accelerators(run)):
        used = None if has_drawn is None else int(has_drawn)
        yield {"kind": "rng", "subject": name, "fingerprint": fingerprint, "progress": used}


def _optimizer_row(optimizer: object) -> Row:
    name, number = known_optimizer(optimizer).labels.values()
    return {
        "kind": "optimizer",
        "subject": name,
        "subject_id": number,
        "fingerprint": weights_fingerprint(progress.history_of(optimizer)),
        "progress": progress.optimizer_steps(optimizer),
        "rate": progress.current_rate(optimizer),
        "loaded": was_loaded(optimizer),
    }


def _scheduler_row(scheduler: object) -> Row:
    name, number = known_scheduler(scheduler).labels.values()
    return {
        "kind": "scheduler",
        "subject": name,
        "subject_id": number,
        "progress": progress.scheduler_calls(scheduler),
        "rate": progress.scheduled_rate(scheduler),
        "loaded": was_loaded(scheduler),
    }
