"""Metrics that measure something else than they seem to."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from event_recorder.checks.evidence import SCALAR_OUTPUT, Curve, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.EVENTS | Channel.OUTPUT


@view
def _attached(run: Evidence) -> list[Row]:
    return run.rows("metric_objects")


@view
def _computations(run: Evidence) -> list[Row]:
    return run.rows("metric_computations")


def _attachments(run: Evidence, row: Row) -> list[Row]:
    return [attached for attached in _attached(run) if attached.metric_id == row.metric_id]


def _name(run: Evidence, row: Row) -> str:
    """Its key in `state.metrics`, or else its class."""
    return str(next((attached.name for attached in _attachments(run, row)), row.metric))


def _first_of_each(rows: Iterator[Row]) -> list[Row]:
    return [own[0] for own in grouped(rows, "metric_id").values()]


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


@rule("metric-miswired", needs=_NEEDS, tables="metric_computations", hint="Give each engine metric objects of its own.")
def metric_is_fed_by_another_engine(run: Evidence) -> Iterator[Finding]:
    """One metric object is attached to two engines, and one ran inside the other's epoch. It reset the metric, and
    its batches went into the other's value. Engines that take turns may share metrics."""

    def others(row: Row) -> set[int]:
        engines = {attached.engine_id for attached in _attachments(run, row)}
        return engines & set(row.fed_by) - {row.engine_id} if row.engine_id in engines else set()

    for row in _first_of_each(row for row in _computations(run) if others(row)):
        name = _name(run, row)
        yield Finding.error(
            name,
            f"One {row.metric} object is attached to {row.engine} and to "
            f"{listing(run.engines[engine_id] for engine_id in sorted(others(row)))}, so {row.engine}'s {name} "
            "includes the other's batches.",
            at=row,
            location=row.location,
            evidence={"updates": row.updates, "examples": row.examples},
        )


_RESET_HINT = "Reset everything that it adds to at the start of each evaluation."


@rule("metric-miswired", needs=_NEEDS, tables="metric_computations", hint=_RESET_HINT)
def metric_is_never_reset(run: Evidence, *, min_epochs: int = 2) -> Iterator[Finding]:
    """A metric was computed, was not reset, and was computed again over `min_epochs` epochs or evaluations, so its
    value mixes old weights with new ones. Running averages are meant to."""
    for rows in grouped(_computations(run), "metric_id").values():
        since_reset = [row for row in rows if row.total_resets == rows[-1].total_resets]
        first, last = since_reset[0], since_reset[-1]
        has_trained_on = first.root_iteration != last.root_iteration and last.updates > first.updates > 0
        if last.epochs >= min_epochs and last.epochs > first.epochs and has_trained_on and not last.running:
            name = _name(run, last)
            yield Finding.warning(
                name,
                f"{name} is not reset: it covered {first.examples:,} examples at first, and at last {last.examples:,} "
                f"from {last.epochs} epochs.",
                at=next(row for row in since_reset if row.epochs > first.epochs),
                location=last.location,
                evidence={"epochs": last.epochs, "examples": last.examples},
            )


@rule("metric-miswired", needs=_NEEDS, tables="metric_computations", hint=_RESET_HINT)
def reset_leaves_a_field(run: Evidence) -> Iterator[Finding]:
    """The `reset` of a metric of your own has twice left a field as it was that updates change and `compute` uses."""
    for row in _first_of_each(row for row in _computations(run) if row.not_reset):
        yield Finding.warning(
            _name(run, row),
            f"{row.metric}.reset leaves {row.not_reset} as it is, so each value includes the epochs before.",
            at=row,
            location=row.location,
        )


@rule(
    "metric-miswired",
    needs=_NEEDS,
    tables="metric_computations",
    explains="run-failed",
    hint="Give the RunningAverage a metric object of its own, and attach each object with one usage.",
)
def metric_is_reset_within_epoch(run: Evidence) -> Iterator[Finding]:
    """A metric that is attached for the whole epoch is also reset in each iteration, as the source of a
    `RunningAverage` is. Its value is that of the last batch, or it has none."""
    for row in _first_of_each(row for row in _computations(run) if row.event == "EPOCH_COMPLETED" and row.discarded):
        own = [one for one in _attachments(run, row) if one.engine_id == row.engine_id and one.event == row.event]
        if own and row.discarded > row.updates and not row.running:
            yield Finding.error(
                own[0].name,
                f"{own[0].name} is computed at the end of the epoch, but covers only {row.updates} of its "
                f"{row.updates + row.discarded} updates: something resets it in between.",
                at=row,
                location=row.location,
                evidence={"updates": row.updates, "discarded": row.discarded},
            )


@rule(
    "metric-miswired",
    needs=_NEEDS,
    tables="metric_computations",
    explains="run-failed",
    hint="Only an attached metric applies its output_transform. Apply it yourself: metric.update(transform(output)).",
)
def update_skips_transform(run: Evidence) -> Iterator[Finding]:
    """A metric with an `output_transform` is attached to no engine, and is updated by code that does not mention the
    transform. It is an error if the metric then raised."""
    for rows in grouped((row for row in _computations(run) if row.untransformed_at), "metric_id").values():
        row, has_raised = rows[0], any(row.status == "raised" for row in rows)
        if has_raised or not _attachments(run, row):
            yield Finding.of(
                "error" if has_raised else "warning",
                row.metric,
                f"{row.metric} has an output_transform, but is updated by hand, which does not apply it"
                f"{', and then raised' if has_raised else ''}.",
                at=row,
                location=row.untransformed_at,
            )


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
