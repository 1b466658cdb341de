"""Which process, engine, call, loss and metric of one recording stands for which of another."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from event_recorder.views.curves import Curve
from event_recorder.views.losses import loss
from event_recorder.views.optimizers import is_rate_search
from event_recorder.views.runs import EngineRun, engine_runs, main_runs, trainings
from event_recorder.views.series import Series, metric_series
from event_recorder.views.tables import AnyTables, Tables, grouped, view
from event_recorder.views.times import Call, Times, call_times

Name = TypeVar("Name", bound=Hashable)

_MOST_ITERATIONS = 2**31


def by_rank(processes: Iterable[AnyTables]) -> dict[tuple[int, int], AnyTables]:
    """By rank, and then by turn: one launch may start several jobs."""
    turns: Counter[int] = Counter()
    found = {}
    for tables in processes:
        rank = tables.manifest.global_rank
        found[rank, turns[rank]] = tables
        turns[rank] += 1
    return found


def renamed(ours: Iterable[Name], theirs: Iterable[Name]) -> dict[Name, Name]:
    """Our name for each of theirs. If as many names have come as have gone, those are paired in order."""
    here = dict.fromkeys(ours)
    there = {name: name for name in theirs}
    new = [name for name in here if name not in there]
    gone = [name for name in there if name not in here]
    return there | dict(zip(gone, new, strict=True)) if len(gone) == len(new) else there


def names_that_ran(tables: Tables) -> list[str]:
    return list(dict.fromkeys(run.engine for run in engine_runs(tables)))


@view
def our_names(ours: Tables, theirs: Tables) -> dict[str, str]:
    """What we call each of their engines."""
    return renamed(names_that_ran(ours), names_that_ran(theirs))


def first_iteration(tables: Tables) -> int:
    """Where the training begins, which for a resumed one is not at 1."""
    return next((run.outermost.first_iteration for run in main_runs(tables)), 1)


@view
def last_iteration(tables: Tables) -> int:
    """The highest of any outermost run."""
    return max((run.outermost.last_iteration for run in engine_runs(tables)), default=0)


def their_times(ours: Tables, theirs: Tables) -> dict[Call, Times]:
    """The times of their calls, under our names."""
    names = our_names(ours, theirs)
    return {call._replace(engine=names.get(call.engine, "")): times for call, times in call_times(theirs).items()}


def trainings_by_engine(tables: Tables) -> dict[str, list[EngineRun]]:
    return grouped((run for run in trainings(tables) if not is_rate_search(tables, run)), "engine")


def paired_losses(ours: Tables, others: Sequence[Tables]) -> list[tuple[EngineRun, Curve, list[Curve]]]:
    """Each trainer's main run and its loss, with the others' losses, all cut to the iterations that they share."""
    found = []
    for engine, own in trainings_by_engine(ours).items():
        training = _longest(own)
        curve = loss(ours, training)
        theirs = [
            loss(other, _counterpart(training, own, runs))
            for other in others
            for name, runs in trainings_by_engine(other).items()
            if our_names(ours, other)[name] == engine
        ]
        theirs = [other for other in theirs if np.isin(curve.iteration, other.iteration).any()]
        for other in theirs:
            curve = curve[np.isin(curve.iteration, other.iteration)]
        if theirs and curve:
            shared = [other[np.isin(other.iteration, curve.iteration)] for other in theirs]
            found.append((training, curve, shared))
    return found


def _longest(runs: Sequence[EngineRun]) -> EngineRun:
    return max(reversed(runs), key=lambda run: run.steps)


def _counterpart(training: EngineRun, ours: list[EngineRun], theirs: list[EngineRun]) -> EngineRun:
    """A loop may call `run` for each epoch, and then the runs pair off by number."""
    position = ours.index(training)
    if len(ours) > 1 and position < len(theirs) and theirs[position].steps == training.steps:
        return theirs[position]
    return _longest(theirs)


def paired_metrics(ours: Tables, others: Sequence[Tables]) -> list[tuple[Series, Curve, list[Curve]]]:
    """Each metric up to the last iteration that all have. The others' curves end with their last value before ours."""
    counterparts = [_their_metrics(ours, other) for other in others]
    found = []
    for series in metric_series(ours, end_to_end=True):
        if theirs := [curves[series.label] for curves in counterparts if series.label in curves]:
            curve = series.curve[series.curve.iteration <= min(other.iteration[-1] for other in theirs)]
            earlier = (other[other.iteration <= curve.iteration.max(initial=-1)] for other in theirs)
            if theirs := list(filter(None, earlier)):
                found.append((series, curve, theirs))
    return found


def _their_metrics(ours: Tables, theirs: Tables) -> dict[str, Curve]:
    """By our label. A script may rename an engine or its data, and an older recording has no names for data."""
    own = grouped(metric_series(ours, end_to_end=True), "name")
    found: dict[str, Curve] = {}
    for name, namesakes in grouped(metric_series(theirs, end_to_end=True), "name").items():
        labels = renamed((series.label for series in own.get(name, [])), (series.label for series in namesakes))
        found |= {labels[series.label]: series.curve for series in namesakes}
    return found


def shared_grid(a: Tables, b: Tables) -> pc.Expression | None:
    """A filter that leaves out the steps that either run left plain. None if there are none."""
    steps = [tables.table("steps", ["engine", "root_iteration", "iteration", "detailed"]) for tables in (a, b)]
    rows = pd.concat([own.astype({"engine": str}) for own in steps]).dropna(subset=["root_iteration", "iteration"])
    rows["key"] = rows.root_iteration * _MOST_ITERATIONS + rows.iteration
    key = pc.field("root_iteration") * _MOST_ITERATIONS + pc.field("iteration")
    grid = None
    for engine, own in rows.groupby("engine"):
        plain = own.key[~own.detailed.fillna(True).astype(bool)]
        if len(plain):
            kept = key.isin(np.setdiff1d(own.key.to_numpy(np.int64), plain.to_numpy(np.int64)))
            is_outside = pc.coalesce((pc.field("engine") != engine) | (pc.field("iteration") == 0), pc.scalar(True))
            grid = (is_outside | kept) if grid is None else grid & (is_outside | kept)
    return grid
