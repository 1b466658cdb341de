"""Metrics that measure something else than they seem to."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from event_recorder.checks.evidence import SCALAR_OUTPUT, Curve, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import ITERATION_EVENTS, Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.EVENTS | Channel.OUTPUT


@view
def _attached(run: Evidence) -> list[Row]:
    return run.rows("metric_objects")


@rule(
    "metric-miswired",
    needs=_NEEDS,
    tables="metric_objects",
    hint="Make one metric for each name, and bind a loop's variable in its transform: lambda out, key=key: out[key].",
)
def metrics_are_identical(run: Evidence) -> Iterator[Finding]:
    """Metrics of one engine always have the same value, and are one object or have transforms that read the same
    thing. A lambda that is made in a loop sees only the last value of the loop's variable."""
    alike: dict[tuple[int, int], list[Row]] = {}
    for row in _attached(run):
        if (row.engine_id, row.name) in run.metrics:
            alike.setdefault((row.engine_id, row.same_as or row.metric_id), []).append(row)
    for rows in alike.values():
        values = run.metrics[rows[0].engine_id, rows[0].name].values
        twins = [row for row in rows if np.array_equal(run.metrics[row.engine_id, row.name].values, values)]
        names = list(dict.fromkeys(row.name for row in twins))
        if len(names) > 1:
            is_one_object = len({row.metric_id for row in twins}) == 1
            why = f"they are one {twins[0].metric} object" if is_one_object else "their transforms read the same thing"
            yield Finding.warning(
                listing(names),
                f"{listing(names)} had the same value each time, at last {values[-1]:.6g}: {why}.",
                at=twins[0],
                location=twins[-1].location,
                evidence={"names": names, "times": len(values)},
            )


@rule("metric-miswired", needs=_NEEDS, tables="metric_objects", hint="Give each engine metric objects of its own.")
def metric_is_fed_by_another_engine(run: Evidence) -> Iterator[Finding]:
    """One metric object is attached to two engines, and one ran inside the other's epoch. It reset the metric, and
    its batches went into the other's value. Engines that take turns may share metrics."""
    for attachments in grouped(_attached(run), "metric_id").values():
        for outer, inner in permutations(attachments, 2):
            if outer.event == "EPOCH_COMPLETED" and (call := _run_before_computation(run, outer, inner.engine_id)):
                yield Finding.error(
                    outer.name,
                    f"One {outer.metric} object is attached to {outer.engine} and to {inner.engine}, so "
                    f"{outer.engine}'s {outer.name} includes the other's batches.",
                    at=call,
                    location=outer.location,
                )


def _run_before_computation(run: Evidence, attached: Row, inner_id: int) -> Row | None:
    """The first computation of a metric that another engine's run came before, within the same epoch."""
    inner = next((one for one in run.engine_runs if one.engine_id == inner_id and one.start and one.nested), None)
    if inner is None or inner.start is None:
        return None
    caller = run.first("handlers", ["event"], seq=inner.start.parent_seq, engine_id=attached.engine_id)
    if caller is None or caller.event not in (*ITERATION_EVENTS, "EPOCH_COMPLETED"):
        return None
    later = pc.field("seq") > inner.start.seq
    same_epoch = {"engine_id": caller.engine_id, "engine_run": caller.engine_run, "epoch": caller.epoch}
    return run.first("handlers", [], later, handler=f"{attached.metric}.completed", event=attached.event, **same_epoch)


_RESET_HINT = "Reset everything that it adds to at the start of each evaluation."


@rule(
    "metric-miswired",
    needs=_NEEDS,
    tables="metric_objects",
    explains="run-failed",
    hint="Give the RunningAverage a metric object of its own, and attach each object with one usage.",
)
def metric_is_reset_within_epoch(run: Evidence) -> Iterator[Finding]:
    """A metric that is attached for the whole epoch is also reset in each iteration, as the source of a
    `RunningAverage` is. Its value is that of the last batch, or it has none."""
    for attachments in grouped(_attached(run), "engine_id").values():
        each_iteration = [row for row in attachments if row.event == "ITERATION_COMPLETED"]
        reset_by = {row.source_id or row.metric_id: row for row in each_iteration if _resets(row)}
        for row in attachments:
            if row.event == "EPOCH_COMPLETED" and row.metric_id in reset_by:
                yield Finding.error(
                    row.name,
                    f"{row.name} is computed at the end of the epoch, but {reset_by[row.metric_id].name} resets the "
                    f"same {row.metric} object in every iteration.",
                    at=run.first("events", [], engine_id=row.engine_id, event=row.event) or row,
                    location=row.location,
                )


def _resets(attached: Row) -> bool:
    """A running average carries on itself, and resets only its source."""
    return attached.source_id is not None or attached.metric != "RunningAverage"


@rule("metric-miswired", needs=_NEEDS, hint=_RESET_HINT)
def value_covers_all_evaluations(run: Evidence, *, min_runs: int = 3, tolerance: float = 0.2) -> Iterator[Finding]:
    """In `min_runs` or more runs, an evaluator's metric follows the mean or the sum of its step's outputs in all runs
    so far, and not in this run: it is within `tolerance` of the way from the one to the other."""
    for (engine_id, name), curve in run.metrics.items():
        if engine_id in run.trainers or len(curve) < min_runs:
            continue
        for path, means in _output_means(run, engine_id).items():
            if (total := _total_behind(curve, means, tolerance)) is not None:
                yield Finding.error(
                    name,
                    f"{name} is the {total} of {run.engines[engine_id]}'s {f'output.{path}'.rstrip('.')} over all "
                    f"{plural(len(means), 'run')} so far. It ended at {curve.values[-1]:.4g}, where the last run alone "
                    f"gives {means[-1]:.4g}.",
                    at=run.row_at("metrics", curve.seq[1]),
                    location=_written_at(run, engine_id, name),
                    evidence={"values": curve.values[-20:], "means": means[-20:]},
                )
                break


@view
def _output_means(run: Evidence, engine_id: int) -> dict[str, NDArray[np.float64]]:
    """For each of an engine's scalar outputs, its mean in each run."""
    own = SCALAR_OUTPUT & (pc.field("engine_id") == engine_id)
    rows = run.totals("tensors", ["path", "engine_run"], own, total=("mean", "sum"), steps=("mean", "count"))
    rows = sorted((row for row in rows if row.steps and row.engine_run), key=lambda row: row.engine_run)
    return {path: np.array([row.total / row.steps for row in runs]) for path, runs in grouped(rows, "path").items()}


def _total_behind(curve: Curve, means: NDArray[np.float64], tolerance: float) -> str | None:
    if len(means) != len(curve):
        return None
    sums = np.cumsum(means)
    for total, expected in (("mean", sums / np.arange(1, len(means) + 1)), ("sum", sums)):
        gap = abs(expected - means)[1:]
        is_telling = gap > 0.02 * abs(means[1:])
        if is_telling.sum() >= 2 and (abs(curve.values - expected)[1:] < tolerance * gap)[is_telling].all():
            return total
    return None


def _written_at(run: Evidence, engine_id: int, name: str) -> str | None:
    made = (row.location for row in _attached(run) if (row.engine_id, row.name) == (engine_id, name))
    writes = (row for row in run.accesses if row.access == "write" and row.target_engine_id == engine_id)
    return next(made, None) or next((row.location for row in writes if row.key == f"metrics.{name}"), None)
