"""What rules know of one process: its tables, the views that every report reads, and a few that only rules need."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from event_recorder.schema import Channel
from event_recorder.views import gradients, losses, metrics, optimizers, runs, series, times, workflow
from event_recorder.views.curves import Curve, joined
from event_recorder.views.gradients import ParameterKey
from event_recorder.views.losses import SCALAR_OUTPUT
from event_recorder.views.runs import EngineRun
from event_recorder.views.tables import IN_ENGINE, Row, Tables, grouped, view

__all__ = ["IN_ENGINE", "SCALAR_OUTPUT", "Curve", "EngineRun", "Evidence", "ParameterKey", "last_weight", "view"]

_SOME_RUNS = 12


class Evidence(Tables):
    """One process of a recording. Treat what its views return as read-only: all rules share it."""

    #: The same rank in each good run that this one is compared with.
    baselines: Sequence["Evidence"] = ()

    engine_runs = cached_property(runs.engine_runs)
    all_trainings = cached_property(runs.trainings)
    trainers = cached_property(runs.trainers)
    engines = cached_property(runs.engine_names)
    registrations = cached_property(runs.registrations)
    accesses = cached_property(workflow.accesses)
    handler_totals = cached_property(times.handler_totals)
    metric_series = cached_property(series.metric_series)
    gradient_norms = cached_property(gradients.gradient_norms)
    parameters = cached_property(optimizers.parameters)
    loss = losses.loss
    loss_path = losses.loss_path
    objectives = losses.objectives
    optimizer_steps = optimizers.optimizer_steps
    steps_in = optimizers.steps_in
    is_rate_search = optimizers.is_rate_search
    optimizers = cached_property(optimizers.optimizer_classes)
    runs = cached_property(runs.run_calls)

    @cached_property
    def channels(self) -> Channel:
        names = self.manifest.settings.get("channels", ["events"])
        return Channel(sum(one.value for name, one in Channel.__members__.items() if name.lower() in names))

    # Engines and their runs

    @cached_property
    def trainings(self) -> list[EngineRun]:
        """The runs that trained. Of very many, as rules read each one's rows: the first, the last and the longest."""
        every = self.all_trainings
        if len(every) <= 3 * _SOME_RUNS:
            return every
        longest = sorted(every[_SOME_RUNS:-_SOME_RUNS], key=lambda one: -one.steps)[:_SOME_RUNS]
        chosen = {*every[:_SOME_RUNS], *longest, *every[-_SOME_RUNS:]}
        return [one for one in every if one in chosen]

    @cached_property
    def evaluations(self) -> list[EngineRun]:
        """The runs of the engines that never trained."""
        return [engine_run for engine_run in self.engine_runs if engine_run.engine_id not in self.trainers]

    def run_of(self, row: Any) -> EngineRun | None:
        """The run in which a row happened."""
        return runs.runs_by_key(self).get((row.engine_id, row.engine_run))

    @cached_property
    def outcomes(self) -> set[str]:
        """How the outermost runs ended."""
        return {one.outcome for one in self.engine_runs if not one.nested} or {"unfinished"}

    def run_location(self, engine: str | int | None, engine_run: int | None = None) -> str | None:
        """The user's line that ran the engine with this name or id: for this run of it, or else at last."""
        own = [one for one in self.engine_runs if engine in (one.engine, one.engine_id)]
        chosen = [one for one in own if one.engine_run == engine_run] or own
        return next((one.location for one in reversed(chosen)), None)

    def has_any(self, name: str) -> bool:
        """Whether a `table` has a row, or a `table.column` a value other than null, zero and false."""
        table, _, column = name.partition(".")
        if not column:
            return self.count(table) > 0
        return any(any(part[column].to_pylist()) for part in self.parts(table, [column]))

    @view
    def outermost_engines(self, engine: str) -> frozenset[str]:
        """The names of this engine and of the outermost ones during which it ran."""
        return frozenset({engine, *(one.outermost.engine for one in self.engine_runs if one.engine == engine)})

    # Handlers

    @view
    def calls(self, handler_id: int) -> list[Row]:
        """The calls of a handler that its filter let through."""
        ran = ["ran", "raised", "unfinished"]
        return self.rows("handlers", ["event", "status", "duration_ns"], handler_id=handler_id, status=ran)

    @view
    def attached_at(self, seq: int | None) -> str | None:
        """Where the handler was attached whose call has this `seq`, if it is a handler's."""
        return next((call.location for call in self.rows("handlers", ["location"], seq=[seq])), None)

    # Numbers over time

    @cached_property
    def metrics(self) -> dict[tuple[int, str], Curve]:
        """Each metric by `engine_id` and name, at the ends of that engine's epochs, against the outermost iteration.

        A curve here covers all the data that the engine ran on. `metric_series` has one for each set.
        """
        pieces: dict[tuple[int, str], list[Curve]] = {}
        for run, curves in metrics.epoch_metrics(self).items():
            for name, curve in curves.items():
                pieces.setdefault((run.engine_id, name), []).append(run.in_outermost(curve))
        return {key: joined(curves) for key, curves in pieces.items()}

    def row_at(self, table: str, seq: Any) -> Row | None:
        """The row behind an entry of a curve or of arrays."""
        return self.first(table, seq=int(seq))

    # Parameters

    @view
    def parameters_of(self, engine_run: EngineRun) -> list[Row]:
        return [row for row in self.parameters if (row.engine_id, row.engine_run) == engine_run.key]

    @view
    def unchanged(self, engine_run: EngineRun | None) -> set[ParameterKey]:
        """The parameters that were looked at several times and never differed: in one run, or with None in any."""
        looks = self.parameters if engine_run is None else self.parameters_of(engine_run)
        return {
            key
            for key, rows in grouped(looks, "key").items()
            if len({row.fingerprint for row in rows} - {None}) <= 1 and rows[0].call_seq != rows[-1].call_seq
        }

    def step_location(self, optimizer_id: int) -> str | None:
        """The user's line that steps the optimizer."""
        row = self.first("weights", ["location"], optimizer_id=optimizer_id)
        return self.optimizer_location(optimizer_id) if row is None else row.location

    def names(self, rows: Iterable[Any]) -> list[str]:
        """The parameters in these rows, with their model in front if there are several."""
        several = optimizers.has_several_models(self)
        names = (f"{row.model}.{row.parameter}" if several and row.model else row.parameter for row in rows)
        return list(dict.fromkeys(names))

    @view
    def optimizer_location(self, optimizer_id: int) -> str | None:
        """The user's line that made the optimizer."""
        own = (row for row in self.parameters if row.optimizer_id == optimizer_id)
        return next((row.location for row in own if row.location), None)

    def backward_location(self, place: Any) -> str | None:
        """The user's line of a run's first backward pass, or of the last one at or before a row."""
        run = self.run_of(place)
        lines = self.objectives(run) if run else {}
        seq = getattr(place, "seq", -1)
        latest = {
            line: curve.seq[curve.seq <= seq].max(initial=-curve.seq[0]) for line, curve in lines.items() if curve
        }
        return max(latest, key=latest.__getitem__, default=None)


def last_weight(names: Sequence[str]) -> str:
    """The parameter nearest to the loss, by which a layer is known: its weight rather than its bias."""
    return next((name for name in reversed(names) if not name.endswith("bias")), names[-1])
