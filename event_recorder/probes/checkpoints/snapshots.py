"""The `snapshots` table, and the moments at which the context is looked at."""

from itertools import islice

import torch

from event_recorder.identity import model_ids
from event_recorder.introspect.torch import progress
from event_recorder.introspect.torch.devices import accelerators_of
from event_recorder.introspect.torch.modules import parameters_in, weights_of
from event_recorder.introspect.torch.optimizers import innermost, parameters_of
from event_recorder.introspect.torch.randomness import generators
from event_recorder.probes.checkpoints.loads import note_use, was_loaded
from event_recorder.probes.hooks import Probe
from event_recorder.probes.optim.optimizers import all_optimizers, known_optimizer
from event_recorder.probes.optim.scheduler import known_scheduler, schedulers_of
from event_recorder.probes.process import facts
from event_recorder.probes.run import Run
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel
from event_recorder.stats.weights import weights_fingerprint


class Context(Probe):
    channel = Channel.EVENTS
    #: Its start and its end are looked at too.
    _is_framed = False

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
        def write(kind: str, thing: object, name: str, number: int, **columns: object) -> None:
            subject = {"kind": kind, "subject": name, "subject_id": number, "loaded": was_loaded(thing)}
            write_row("snapshots", {"moment": moment, **subject, **columns})

        run = self.run
        if Channel.STATE not in run.channels:
            return
        for name, model in run.models:
            note_use(model)
            fingerprint = weights_fingerprint(tensor for _, tensor in weights_of(model))
            write("weights", model, name, model_ids(model), fingerprint=fingerprint)
        for row in generators(_accelerators(run)):
            write_row("snapshots", {"moment": moment, "kind": "rng", **row})
        optimizers = _optimizers(run)
        for optimizer in optimizers:
            name, number = known_optimizer(optimizer).labels.values()
            fingerprint = weights_fingerprint(progress.history_of(optimizer))
            steps = progress.optimizer_steps(optimizer)
            rate = progress.current_rate(optimizer)
            write("optimizer", optimizer, name, number, fingerprint=fingerprint, progress=steps, rate=rate)
            if moment == "epoch_start":
                facts.tell(("optimizer", name, number), progress.optimizer_settings(optimizer))
        for scheduler in progress.outermost([each for optimizer in optimizers for each in schedulers_of(optimizer)]):
            name, number = known_scheduler(scheduler).labels.values()
            calls = progress.scheduler_calls(scheduler)
            write("scheduler", scheduler, name, number, progress=calls, rate=progress.scheduled_rate(scheduler))
            if moment == "epoch_start":
                facts.tell(("scheduler", name, number), progress.scheduler_settings(scheduler))


def _optimizers(run: Run) -> list[object]:
    """Those that the step can reach. Failing that, in an outermost run, those of its models."""
    reachable = list(map(innermost, run.models.optimizers))
    if reachable or run.outermost is not None:
        return list({id(optimizer): optimizer for optimizer in reachable}.values())
    own = {id(parameter) for _, model in run.models for parameter in parameters_in(model)}
    return [optimizer for optimizer in all_optimizers() if not own.isdisjoint(map(id, parameters_of(optimizer)))]


def _accelerators(run: Run) -> list[torch.device]:
    return accelerators_of(tensor for _, model in run.models for _, tensor in islice(weights_of(model), 1))
