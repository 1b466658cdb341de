"""A loss or a metric that is worse at the same iteration."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import IN_ENGINE, Curve, EngineRun, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.regression.baselines import HINT, in_baselines, our_names, upper_limit
from event_recorder.compare.aspects import CLOCK_NAMES
from event_recorder.schema import Channel
from event_recorder.views.tables import Row, grouped

_HIGHER_IS_BETTER, _LOWER_IS_BETTER = -1, 1


@rule("regression", needs=Channel.OUTPUT | Channel.OPTIM, baseline=True, hint=HINT)
def loss_is_worse(run: Evidence, *, loss_share: float = 0.25, min_steps: int = 16) -> Iterator[Finding]:
    """Over the last quarter of the iterations that both runs have, the training loss is above the baseline's by more
    than its noise, and by a share of `loss_share` of what the baseline gained. With fewer than `min_steps` iterations
    it is a note."""
    for engine, ours, theirs in _paired_losses(run):
        window = _last_quarter(ours)
        values = sorted(_mean(_last_quarter(curve)) for curve in theirs)
        value = _mean(window)
        # A resumed run has made most of its gain earlier. And where the seed draws the data, it sets the loss's scale.
        gains = [_first_loss(run) - value, *(_first_loss(baseline) - values[-1] for baseline in run.baselines)]
        margins = [_loss_margin(curve, loss_share) for curve in theirs]
        limit = upper_limit(values, max(margins + [loss_share * gain for gain in gains if np.isfinite(gain)]))
        if np.isfinite(limit) and not value <= limit:
            yield Finding.of(
                "warning" if len(ours) >= min_steps else "note",
                "loss",
                f"The loss averages {value:.4g} over iterations {window.iteration[0]} to {window.iteration[-1]}, "
                f"against {in_baselines([f'{one:.4g}' for one in values])}. Up to {limit:.4g} would pass.",
                at=run.row_at("steps", _step_at(run, engine, window)),
                location=engine.location,
                evidence={"value": value, "baselines": values, "limit": limit},
            )


@view
def _paired_losses(run: Evidence) -> list[tuple[EngineRun, Curve, list[Curve]]]:
    """Each trainer's main run and its loss, with the baselines' losses, all cut to the iterations that they share."""
    found = []
    for engine, trainings in _trainings(run).items():
        training = _main(trainings)
        curves = [run.loss(training)]
        for baseline in run.baselines:
            for name, theirs in _trainings(baseline).items():
                if our_names(run, baseline)[name] == engine:
                    # A loop may call `run` for each epoch, and then the runs pair off by number.
                    same = theirs[trainings.index(training) :][:1] if len(trainings) > 1 else []
                    curves.append(baseline.loss(same[0] if same and same[0].steps == training.steps else _main(theirs)))
        ours, *others = curves
        others = [curve for curve in others if np.isin(ours.iteration, curve.iteration).any()]
        shared = ours.iteration
        for curve in others:
            shared = np.intersect1d(shared, curve.iteration)
        if others and len(shared):
            ours, *others = (curve[np.isin(curve.iteration, shared)] for curve in (ours, *others))
            found.append((training, ours, others))
    return found


def _trainings(run: Evidence) -> dict[str, list[EngineRun]]:
    return grouped((one for one in run.trainings if not run.is_rate_search(one)), "engine")


def _first_loss(run: Evidence) -> float:
    """Before any step. NaN if there are several trainers, whose losses need not be alike."""
    trainers = list(_trainings(run).values())
    curve = run.loss(trainers[0][0]) if len(trainers) == 1 else None
    return float(curve.values[0]) if curve else np.nan


def _main(trainings: Sequence[EngineRun]) -> EngineRun:
    return max(reversed(trainings), key=lambda training: training.steps)


def _step_at(run: Evidence, training: EngineRun, window: Curve) -> int:
    step = run.first("steps", [], training.where & (pc.field("iteration") >= int(window.iteration[0])))
    return -1 if step is None else int(step.seq)


def _last_quarter(curve: Curve) -> Curve:
    return curve[-max(len(curve) // 4, 1) :]


def _mean(curve: Curve) -> float:
    with np.errstate(all="ignore"):
        return float(curve.values.mean())


def _loss_margin(baseline: Curve, share: float) -> float:
    """How much worse another seed can be."""
    end = _last_quarter(baseline)
    level = _mean(end)
    gain = _mean(baseline[: max(len(baseline) // 20, 2)]) - level
    with np.errstate(all="ignore"):
        scatter = float(end.values.std())
    if not gain > scatter:  # as with an adversarial loss, or a model that starts converged
        return max(abs(level) / 2, 3 * scatter)
    # Another seed may be a little behind, which matters while the loss still falls.
    behind = _mean(baseline[len(baseline) // 4 : len(baseline) // 2 + 1]) - level
    # A seed that also draws the data or a teacher moves the level at which the loss settles.
    settles_higher = min(abs(level), gain) / 2
    return float(max(share * gain, behind, settles_higher, 5 * scatter / np.sqrt(len(end))))


@rule("regression", needs=Channel.OUTPUT, baseline=True, hint=HINT)
def metric_is_worse(run: Evidence, *, metric_share: float = 0.05) -> Iterator[Finding]:
    """At the last iteration that both runs have, a metric is worse by a share of `metric_share` of its value, and by
    more than its recent changes and the number of examples explain. Which way is worse comes from the metric's class,
    or else from the way it went in the baseline. If neither tells, any large change counts, unless the loss is
    better."""
    for series, curve in _metrics(run, run).items():
        theirs = [_metrics(run, baseline)[series] for baseline in run.baselines if series in _metrics(run, baseline)]
        ours, theirs = _up_to_the_same_iteration(curve, theirs)
        if not theirs:
            continue
        row = run.row_at("metrics", ours.seq[-1])
        assert row is not None
        engine_id, name = row.engine_id, row.name
        value, values = float(ours.values[-1]), sorted(float(curve.values[-1]) for curve in theirs)
        known = _direction_by_class(run, engine_id, name)
        direction = known or _direction_by_trend(theirs)
        sign = direction or (_LOWER_IS_BETTER if value > values[-1] else _HIGHER_IS_BETTER)
        margin = max(_metric_margin(curve, direction, metric_share, _examples(run, engine_id)) for curve in theirs)
        limit = sign * upper_limit([sign * one for one in values], margin)
        if not np.isfinite(limit) or sign * value <= sign * limit:
            continue
        # What a script measures with a clock changes with the machine's load, and other rules judge the times.
        is_doubtful = (not known and CLOCK_NAMES.search(name)) or (not direction and _loss_is_better(run))
        yield Finding.of(
            "note" if is_doubtful else "warning",
            name,
            f"{name} is {value:.4g}, against {in_baselines([f'{one:.4g}' for one in values])} by the same iteration. "
            f"{'Up' if sign == _LOWER_IS_BETTER else 'Down'} to {limit:.4g} would pass.",
            at=row,
            location=run.run_location(engine_id),
            evidence={"value": value, "baselines": values, "limit": limit},
        )


@view
def _metrics(run: Evidence, of: Evidence) -> dict[tuple[str, str, int], Curve]:
    """The metrics of the run `of`, by the engine's name in `run`, their own, and their turn within an iteration.

    One evaluator may run on several loaders in turn, or several of one name; or a new one may be made for each epoch.
    """
    turns: Counter[tuple[str, str, int]] = Counter()
    series: dict[tuple[str, str, int], list[Row]] = {}
    for row in of.rows("metrics", ["name", "value"], IN_ENGINE):
        engine_run, turn = of.run_of(row), 0
        if engine_run is not None and engine_run.nested:
            turn = turns[row.engine, row.name, row.root_iteration]
            turns[row.engine, row.name, row.root_iteration] += 1
        series.setdefault((our_names(run, of).get(row.engine, ""), row.name, turn), []).append(row)
    return {
        key: Curve(
            np.array([row.seq for row in rows]),
            np.array([row.root_iteration for row in rows]),
            np.array([row.value for row in rows], float),
        )
        for key, rows in series.items()
    }


def _up_to_the_same_iteration(ours: Curve, theirs: Sequence[Curve]) -> tuple[Curve, list[Curve]]:
    """Where the runs measure at other iterations, a baseline's value is its last one before ours."""
    if not theirs:
        return ours, []
    if not all((np.diff(curve.iteration) > 0).all() for curve in (ours, *theirs)):
        # The count starts anew, as in an evaluator that a loop of the script's runs. The values then pair off in order.
        count = min(map(len, (ours, *theirs)))
        return ours[:count], [curve[:count] for curve in theirs]
    ours = ours[ours.iteration <= min(curve.iteration[-1] for curve in theirs)]
    earlier = [curve[curve.iteration <= ours.iteration.max(initial=-1)] for curve in theirs]
    return ours, [curve for curve in earlier if len(curve)]


def _direction_by_class(run: Evidence, engine_id: int, name: str) -> int:
    row = run.first("metric_objects", ["better"], engine_id=engine_id, name=name) if run.has("metric_objects") else None
    return {"higher": _HIGHER_IS_BETTER, "lower": _LOWER_IS_BETTER}.get(getattr(row, "better", ""), 0)


def _direction_by_trend(baselines: Sequence[Curve]) -> int:
    """A good run gets better, so a steady trend shows the better way."""
    directions = set()
    for curve in baselines:
        with np.errstate(all="ignore"):
            change, path = curve.values[-1] - curve.values[0], np.abs(np.diff(curve.values)).sum()
        is_steady = len(curve) >= 3 and abs(change) > max(path / 2, 0.1 * abs(curve.values[-1]))
        directions.add((_HIGHER_IS_BETTER if change > 0 else _LOWER_IS_BETTER) if is_steady else 0)
    return directions.pop() if len(directions) == 1 else 0


@view
def _examples(run: Evidence, engine_id: int) -> int:
    """About how many examples an epoch of this engine has."""
    has_rows = pc.field("nonfinite").is_valid() & (pc.list_value_length(pc.field("shape")) > 0)
    leaf = run.first("tensors", ["shape"], has_rows, engine_id=engine_id, source="batch")
    lengths = [row.epoch_length for row in run.runs if row.engine_id == engine_id and row.epoch_length]
    return max(int(min(lengths, default=1) * (leaf.shape[0] if leaf else 32)), 1)


def _metric_margin(baseline: Curve, direction: int, share: float, examples: int) -> float:
    """How much worse another seed can be."""
    value = abs(float(baseline.values[-1]))
    recent = baseline.values[-max(len(baseline) // 2 + 1, 3) :]
    with np.errstate(all="ignore"):
        # With one value there is no telling how settled it is.
        unsettled = 1.5 * float(np.ptp(recent)) if len(recent) > 1 else 0.25 * value
    if direction != _LOWER_IS_BETTER and value <= 1:  # a share of the examples, as a rule
        chance = 4 * np.sqrt(max(value * (1 - value), 0.09) / examples)
        return float(max(share * value, np.hypot(unsettled, chance), 0 if direction else value / 4))
    # An error or a loss differs between seeds by a factor, all the more when little is left of it.
    gain = abs(float(baseline.values[0] - baseline.values[-1]))
    factor = 10 * share + 5 / np.sqrt(examples) if direction != _HIGHER_IS_BETTER else 2 * share
    return float(max(factor * value, unsettled, gain / 4))


def _loss_is_better(run: Evidence) -> bool:
    pairs = _paired_losses(run)
    return any(_mean(_last_quarter(ours)) < min(_mean(_last_quarter(c)) for c in theirs) for _, ours, theirs in pairs)
