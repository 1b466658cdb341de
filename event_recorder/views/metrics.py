"""The metrics of each run, and which runs measure the same thing: one engine on one set of data."""

import re
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from event_recorder.views import runs
from event_recorder.views.curves import Curve, joined
from event_recorder.views.runs import EngineRun
from event_recorder.views.tables import IN_ENGINE, RUN, Row, Tables, view

_CLASS_INDEX = re.compile(r"\[\d+\]$")
_SETS_METRIC = pc.starts_with(pc.field("key").cast("string"), "metrics.") & pc.field("after_number").is_valid()


def without_class(name: str) -> str:
    """`recall` for `recall[2]`."""
    return _CLASS_INDEX.sub("", name)


@view
def epoch_metrics(tables: Tables) -> dict[EngineRun, dict[str, Curve]]:
    """By run and name: what it left in `state.metrics` at the end of each epoch, or its caller added to that."""
    is_measured = IN_ENGINE & ~pc.coalesce(pc.field("carried"), pc.scalar(False))
    found = runs.curves_by_run(tables, "metrics", "name", "value", is_measured)
    for run, curves in found.items():
        if run.engine_id not in runs.trainers(tables):  # until its `COMPLETED` handlers have run, a value may be stale
            found[run] = {name: curve.per_iteration("last") for name, curve in curves.items()}
    for (run, name), curve in dict(_added_by_callers(tables)).items():
        found.setdefault(run, {}).setdefault(name, curve)
    return found


def _added_by_callers(tables: Tables) -> Iterator[tuple[tuple[EngineRun, str], Curve]]:
    """Such as a perplexity that a handler works out from the loss of the evaluation that it has just run."""
    ended: dict[tuple[int, int | None], list[tuple[int, EngineRun]]] = {}
    for run in runs.engine_runs(tables):
        if run.nested and run.start and run.end:
            ended.setdefault((run.engine_id, run.start.root_iteration), []).append((run.end.seq, run))
    if not ended:
        return
    chosen = _SETS_METRIC & (pc.field("engine_id") != pc.field("target_engine_id"))
    columns = ["target_engine_id", "key", "after_number"]
    for row in tables.rows("state_changes", columns, chosen, target_engine_id={engine for engine, _ in ended}):
        if earlier := [run for seq, run in ended.get((row.target_engine_id, row.root_iteration), ()) if seq < row.seq]:
            point = (row.seq, earlier[-1].last_iteration, row.after_number)
            yield (earlier[-1], row.key.removeprefix("metrics.")), Curve(*(np.array([number]) for number in point))


@view
def metrics(tables: Tables) -> dict[EngineRun, dict[str, Curve]]:
    """As `epoch_metrics`, with the changes within the epochs of a training. An evaluator's are only partial results."""
    found = {run: dict(curves) for run, curves in epoch_metrics(tables).items()}
    for (run, name), changes in _changes(tables).items():
        at_ends = found.setdefault(run, {}).get(name, Curve())
        between_ends = changes[~np.isin(changes.iteration, at_ends.iteration)].per_iteration("last")
        found[run][name] = joined([at_ends, between_ends])
    return {run: found[run] for run in runs.engine_runs(tables) if run in found}


def _changes(tables: Tables) -> dict[tuple[EngineRun, str], Curve]:
    """What was written into the metrics of an outermost training, by its own handlers or by those of an evaluator."""
    training = {run.outermost for run in runs.main_runs(tables)}
    # What is set before the first iteration is a starting value, and no measurement.
    chosen = _SETS_METRIC & (pc.field("root_iteration") > 0)
    by = [*RUN, "target_engine_id", "key"]
    pieces: dict[tuple[EngineRun, str], list[Curve]] = {}
    for key, rows in tables.groups("state_changes", by, ["seq", "root_iteration", "after_number"], chosen).items():
        writer = runs.runs_by_key(tables).get(key[:2])
        if writer is not None and writer.outermost in training and writer.outermost.engine_id == key[2]:
            curve = Curve(rows.seq, rows.root_iteration, rows.after_number)
            pieces.setdefault((writer.outermost, key[3].removeprefix("metrics.")), []).append(curve)
    return {key: joined(curves) for key, curves in pieces.items()}


@view
def direction(tables: Tables, engine_id: int, name: str) -> Literal["lower", "higher"] | None:
    """Which way a metric is better, if Ignite's class tells."""
    row = tables.first("metric_objects", ["better"], engine_id=engine_id, name=name)
    return None if row is None else row.better


@view
def subjects(tables: Tables) -> dict[EngineRun, Hashable]:
    """For each run with metrics, a value that is equal for the runs that measure the same thing.

    That is its engine and its data. But either may be made afresh for each evaluation, and the data may be unknown.
    Then the run is known by its place: the line and the handler that ran it, and its turn there.
    """
    learners = {run.engine_id for run in runs.main_runs(tables)} & runs.trainers(tables)
    starts = {run: run.start for run in metrics(tables) if run.start and run.engine_id not in learners}
    engines = _recurring(starts, lambda start: start.engine_id)
    data = _recurring(starts, lambda start: start.data_id)
    callers = _callers(tables, [start for run, start in starts.items() if None in (engines[run], data[run])])
    training_starts = [run.seq for run in runs.main_runs(tables) if learners]

    found: dict[EngineRun, Hashable] = {run: runs.engine_labels(tables)[run.engine_id] for run in metrics(tables)}
    turns: dict[Hashable, dict[Hashable, int]] = {}
    for run, start in starts.items():
        found[run] = (found[run], engines[run], data[run])
        if engines[run] is not None and data[run] is not None:
            continue
        handler, event = callers.get(start.parent_seq, (None, None))
        place = (found[run], start.location, start.data, handler)
        if run.nested:
            occasion: Hashable = (run.outer, start.root_iteration, event)
        elif training_starts or start.data_id is not None:
            occasion = bisect(training_starts, run.seq)
        else:  # a loop of the script's own may have trained in between
            occasion = run
        earlier = turns.setdefault((place, occasion), {})
        identity = run if start.data_id is None else (start.engine_id, start.data_id)
        found[run] = (place, earlier.setdefault(identity, len(earlier)))
    return found


def _recurring(starts: dict[EngineRun, Row], identify: Callable[[Row], int | None]) -> dict[EngineRun, int | None]:
    """Each run's identity, or None if that occurs at only one point of the training."""
    moments: dict[int | None, set[Hashable]] = {}
    for run, start in starts.items():
        moments.setdefault(identify(start), set()).add((run.outermost, start.root_iteration))
    return {run: identify(start) if len(moments[identify(start)]) > 1 else None for run, start in starts.items()}


def _callers(tables: Tables, starts: list[Row]) -> dict[int, tuple[Hashable, str]]:
    """The handler and the event behind each of these runs, by `parent_seq`."""
    calls = {start.parent_seq for start in starts} - {None}
    rows = tables.rows("handlers", ["handler", "location", "event"], seq=calls) if calls else []
    return {row.seq: ((row.handler, row.location), row.event) for row in rows}
