"""A loss or a metric that is worse at the same iteration."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Finding, rule
from event_recorder.checks.evidence import Evidence, view
from event_recorder.compare.aspects import CLOCK_NAMES
from event_recorder.compare.pairing import paired_losses, paired_metrics, trainings_by_engine
from event_recorder.compare.tolerances import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    direction_by_trend,
    in_baselines,
    last_quarter,
    loss_margin,
    metric_margin,
    upper_limit,
)
from event_recorder.schema import Channel
from event_recorder.views import metrics

_SIGNS = {"higher": HIGHER_IS_BETTER, "lower": LOWER_IS_BETTER, None: 0}


@rule("regression", needs=Channel.OUTPUT | Channel.OPTIM, baseline=True)
def loss_is_worse(run: Evidence, *, loss_share: float = 0.25, min_steps: int = 16) -> Iterator[Finding]:
    """Over the last quarter of the iterations that both runs have, the training loss is above the baseline's by more
    than its noise, and by a share of `loss_share` of what the baseline gained. With fewer than `min_steps` iterations
    it is a note."""
    for training, ours, theirs in paired_losses(run, run.baselines):
        window = last_quarter(ours)
        values = sorted(last_quarter(curve).mean() for curve in theirs)
        value = window.mean()
        # A resumed run has made most of its gain earlier. And where the seed draws the data, it sets the loss's scale.
        gains = [_first_loss(run) - value, *(_first_loss(baseline) - values[-1] for baseline in run.baselines)]
        margins = [loss_margin(curve, loss_share) for curve in theirs]
        limit = upper_limit(values, max(margins + [loss_share * gain for gain in gains if np.isfinite(gain)]))
        if np.isfinite(limit) and not value <= limit:
            yield Finding.of(
                "warning" if len(ours) >= min_steps else "note",
                "loss",
                f"The loss averages {value:.4g} over iterations {window.iteration[0]} to {window.iteration[-1]}, "
                f"against {in_baselines([f'{one:.4g}' for one in values])}. Up to {limit:.4g} would pass.",
                at=run.first("steps", None, training.where, iteration=int(window.iteration[0])),
                evidence={"value": value, "baselines": values, "limit": limit},
            )


def _first_loss(run: Evidence) -> float:
    """Before any step. NaN if there are several trainers, whose losses need not be alike."""
    trainers = list(trainings_by_engine(run).values())
    if len(trainers) == 1 and (curve := run.loss(trainers[0][0])):
        return float(curve.values[0])
    return np.nan


@rule("regression", needs=Channel.OUTPUT, baseline=True)
def metric_is_worse(run: Evidence, *, metric_share: float = 0.05) -> Iterator[Finding]:
    """At the last iteration that both runs have, a metric is worse by a share of `metric_share` of its value, and by
    more than its recent changes and the number of examples explain. Which way is worse comes from the metric's class,
    or else from the way it went in the baseline. If neither tells, any large change counts, unless the loss is
    better."""
    for series, ours, theirs in paired_metrics(run, run.baselines):
        name = series.name
        engine_id = series.last_run.engine_id
        if metrics.without_class(name) != name:  # one class has too few examples to be judged alone
            continue
        value = float(ours.values[-1])
        values = sorted(float(curve.values[-1]) for curve in theirs)
        known = _SIGNS[metrics.direction(run, engine_id, name)]
        direction = known or direction_by_trend(theirs)
        sign = direction or (LOWER_IS_BETTER if value > values[-1] else HIGHER_IS_BETTER)
        margin = max(metric_margin(curve, direction, metric_share, _examples(run, engine_id)) for curve in theirs)
        limit = sign * upper_limit([sign * one for one in values], margin)
        if not np.isfinite(limit) or sign * value <= sign * limit:
            continue
        # What a script measures with a clock changes with the machine's load, and other rules judge the times.
        is_doubtful = (not known and CLOCK_NAMES.search(name)) or (not direction and _loss_is_better(run))
        data = f" on {series.source.data}" if series.source.data else ""
        yield Finding.of(
            "note" if is_doubtful else "warning",
            name,
            f"{name}{data} is {value:.4g}, against {in_baselines([f'{one:.4g}' for one in values])} "
            f"by the same iteration. {'Up' if sign == LOWER_IS_BETTER else 'Down'} to {limit:.4g} would pass.",
            at=run.row_at("metrics", ours.seq[-1]) or run.row_at("state_changes", ours.seq[-1]),
            location=run.run_location(engine_id),
            evidence={"value": value, "baselines": values, "limit": limit},
        )


@view
def _examples(run: Evidence, engine_id: int) -> int:
    """About how many examples an epoch of this engine has."""
    has_rows = pc.field("nonfinite").is_valid() & (pc.list_value_length(pc.field("shape")) > 0)
    leaf = run.first("tensors", ["shape"], has_rows, engine_id=engine_id, source="batch")
    lengths = [row.epoch_length for row in run.runs if row.engine_id == engine_id and row.epoch_length]
    return max(int(min(lengths, default=1) * (leaf.shape[0] if leaf else 32)), 1)


def _loss_is_better(run: Evidence) -> bool:
    return any(
        last_quarter(ours).mean() < min(last_quarter(curve).mean() for curve in theirs)
        for _, ours, theirs in paired_losses(run, run.baselines)
    )
