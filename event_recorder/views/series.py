"""Losses, outputs, metrics and rates by name, on one axis of iterations through all the runs of a process."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from event_recorder.views import losses, metrics, optimizers, runs
from event_recorder.views.curves import Curve, Ints, joined
from event_recorder.views.gradients import clipped_norms, gradient_norm
from event_recorder.views.incidents import incidents
from event_recorder.views.runs import EngineRun
from event_recorder.views.tables import Tables, view

SEARCH = "learning-rate search"
#: More runs with one optimizer than this are being driven by a loop, and are one training.
_MOST_SEPARATE_RUNS = 5


class Source(NamedTuple):
    """Where numbers come from."""

    #: An engine, or the optimizer of a rate.
    owner: str
    #: What the user called the data, if the engine ran on several sets.
    data: str = ""

    def __str__(self) -> str:
        return f"{self.owner} on {self.data}" if self.data else self.owner


@dataclass(frozen=True, eq=False)
class Series:
    source: Source
    name: str
    #: Such as `run 2`; empty if there was one training.
    run: str
    #: Its iterations are positions in the `Course`.
    curve: Curve
    #: The run that gave its last value.
    last_run: EngineRun

    @property
    def label(self) -> str:
        """Such as `evaluator on val_loader: accuracy, run 2`."""
        label = ": ".join(filter(None, [str(self.source), self.name]))
        return f"{label}, {self.run}" if self.run else label

    @property
    def has_gaps(self) -> bool:
        """Whether some of its steps have no value, as under thinning."""
        return not self.last_run.nested and bool(len(self.curve) <= np.ptp(self.curve.iteration))

    @property
    def _steps(self) -> Ints:
        """Each value's step, from 0. A nested training has many in one of the course's iterations."""
        return self.curve.iteration - self.curve.iteration.min() if self.has_gaps else np.arange(len(self.curve))

    @property
    def window(self) -> int:
        """One batch's loss is noisy, so the start and the end of a series are means over so many steps."""
        return max(int(self._steps.max() + 1) // 10, 1)

    @property
    def beginning(self) -> Curve:
        return self.curve[self._steps < self.window]

    @property
    def end(self) -> Curve:
        return self.curve[self._steps > self._steps[-1] - self.window]


#: Some numbers of one run.
Piece = tuple[Source, str, EngineRun, Curve]


class Course:
    """The outermost runs that train, which give every other run its place on the axis of iterations."""

    def __init__(self, tables: Tables, end_to_end: bool = False) -> None:
        """With `end_to_end`, each run continues the iterations of the one before, rather than having its own."""
        self.runs = list(dict.fromkeys(run.outermost for run in runs.main_runs(tables)))
        #: What to add to each run's iterations.
        self.offsets = dict.fromkeys(self.runs, 0)
        self._labels = dict.fromkeys(self.runs, "")
        if end_to_end:
            self._join(self.runs)
        else:
            self._tell_apart(tables)
        #: The starts and ends of these runs, between which the others lie.
        calls = ((row, runs.runs_by_key(tables)[row.engine_id, row.engine_run]) for row in runs.run_calls(tables))
        self._marks = [(row.seq, run, row.iteration or 0) for row, run in calls if run in self.offsets]

    def _join(self, own: list[EngineRun]) -> None:
        reached = own[0].first_iteration - 1 if own else 0
        for run in own:
            self.offsets[run] = reached - (run.first_iteration - 1)
            reached = run.last_iteration + self.offsets[run]

    def _tell_apart(self, tables: Tables) -> None:
        by_optimizer: dict[tuple[str, int | None], list[EngineRun]] = {}
        for run in self.runs:
            steps = optimizers.updates(tables).get(run.key)
            if optimizers.is_rate_search(tables, run):
                self._labels[run] = SEARCH
            else:
                engine = runs.engine_labels(tables)[run.engine_id]
                by_optimizer.setdefault((engine, steps.optimizer_id[0] if steps else None), []).append(run)
        by_engine: dict[str, list[list[EngineRun]]] = {}
        for (engine, _), own in by_optimizer.items():
            is_loop = len(own) > _MOST_SEPARATE_RUNS
            by_engine.setdefault(engine, []).extend([own] if is_loop else [[run] for run in own])
        for trainings in by_engine.values():
            trainings.sort(key=lambda own: own[0].seq)
            is_one_engine = len({own[0].engine_id for own in trainings}) == 1
            for position, own in enumerate(trainings, 1):
                self._join(own)
                if len(trainings) > 1:
                    self._labels |= dict.fromkeys(own, f"run {own[0].engine_run if is_one_engine else position}")

    def label(self, run: EngineRun) -> str:
        return self._labels.get(self._locate(run)[0], "")

    def _locate(self, run: EngineRun) -> tuple[EngineRun, int | None]:
        """The run of the course to which a run belongs. For one outside it, also how far that one had come."""
        if run.outermost in self.offsets or not self.runs:
            return run.outermost, None
        if before := bisect_right(self._marks, run.seq, key=lambda mark: mark[0]):
            return self._marks[before - 1][1:]
        return self.runs[0], self.runs[0].first_iteration - 1

    def series(self, pieces: Iterable[Piece]) -> list[Series]:
        found: dict[tuple[Source, str, str], list[tuple[EngineRun, Curve]]] = {}
        for source, name, run, curve in pieces:
            training, reached = self._locate(run)
            iteration = run.in_outermost(curve).iteration if reached is None else np.full(len(curve), reached)
            if placed := replace(curve, iteration=iteration + self.offsets.get(training, 0)):
                found.setdefault((source, name, self.label(run)), []).append((run, placed))
        return [Series(*key, joined(curve for _, curve in own), own[-1][0]) for key, own in found.items()]


course = view(Course)


def _of_main_runs(tables: Tables, curves_of: Callable[[Tables, EngineRun], dict[str, Curve]]) -> list[Series]:
    labels = runs.engine_labels(tables)
    return course(tables).series(
        (Source(labels[run.engine_id]), name, run, curve)
        for run in runs.main_runs(tables)
        for name, curve in curves_of(tables, run).items()
    )


@view
def loss_series(tables: Tables) -> list[Series]:
    return _of_main_runs(tables, losses.losses)


@view
def output_series(tables: Tables) -> list[Series]:
    return _of_main_runs(tables, losses.other_outputs)


def norm_series(tables: Tables) -> list[Series]:
    name = "norm after clipping" if len(clipped_norms(tables)) else "norm"
    return _of_main_runs(tables, lambda tables, run: {name: gradient_norm(tables, run)})


def incident_series(tables: Tables) -> list[Series]:
    """Where the incidents lie. The values are their sizes."""
    return course(tables).series(
        (Source(""), "", one.run, Curve(np.array([one.at.seq]), np.array([one.at.iteration]), np.array([one.size])))
        for one in incidents(tables)
    )


def final_loss(tables: Tables) -> Series | None:
    """The whole loss of the last training. A learning-rate search counts only if there was nothing else."""
    found = _of_main_runs(tables, lambda tables, run: {"loss": losses.loss(tables, run)})
    return max(found, key=lambda series: (series.run != SEARCH, series.curve.seq[-1]), default=None)


@view
def metric_series(tables: Tables, end_to_end: bool = False) -> list[Series]:
    """A series for each metric of each engine on each set of data. Those for single classes come last."""
    sources = _sources(tables)
    found = course(tables, end_to_end).series(
        (sources[run], name, run, curve) for run, own in metrics.metrics(tables).items() for name, curve in own.items()
    )
    return sorted(found, key=lambda series: metrics.without_class(series.name) != series.name)


def _sources(tables: Tables) -> dict[EngineRun, Source]:
    """Namesakes are told apart by the names of their data, and failing that by numbers: `evaluator#2`.

    Each training is taken alone, so that the evaluators of a sweep's trials keep one name.
    """
    namesakes: dict[tuple[str, str], dict[Hashable, list[EngineRun]]] = {}
    for run, subject in metrics.subjects(tables).items():
        key = (runs.engine_labels(tables)[run.engine_id], course(tables).label(run) if runs.trainings(tables) else "")
        namesakes.setdefault(key, {}).setdefault(subject, []).append(run)
    with_several = {engine for (engine, _), own in namesakes.items() if len(set(map(_data_name, own.values()))) > 1}
    found: dict[EngineRun, Source] = {}
    for (engine, _), by_subject in namesakes.items():
        seen: Counter[str] = Counter()
        for own in by_subject.values():
            name = _data_name(own)
            seen[name] += 1
            owner = f"{engine}#{seen[name]}" if seen[name] > 1 else engine
            found |= dict.fromkeys(own, Source(owner, name if engine in with_several else ""))
    return found


def _data_name(evaluations: list[EngineRun]) -> str:
    return next((run.start.data for run in evaluations if run.start and run.start.data), "")


@view
def rate_series(tables: Tables) -> list[Series]:
    """The rate that each parameter group stepped with. Groups that always agree share a series."""
    return course(tables).series(_rate_pieces(tables))


def _rate_pieces(tables: Tables) -> Iterator[Piece]:
    rates = optimizers.group_rates(tables)
    alike: dict[int, dict[bytes, list[int]]] = {}
    for (optimizer_id, group), by_run in rates.items():
        alike.setdefault(optimizer_id, {}).setdefault(joined(by_run.values()).values.tobytes(), []).append(group)
    for optimizer_id, schedules in alike.items():
        source = Source(optimizers.optimizer_labels(tables)[optimizer_id])
        for first, *others in schedules.values():
            name = f"group {first} and {len(others)} more" if others else f"group {first}"
            for run, curve in rates[optimizer_id, first].items():
                yield source, name if len(schedules) > 1 else "", run, curve
