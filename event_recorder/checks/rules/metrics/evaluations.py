"""Evaluations that do not follow the training."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule
from event_recorder.checks.courses import Course, courses
from event_recorder.checks.samples import (
    class_losses,
    is_scored,
    passes,
    training_of,
)
from event_recorder.views.metrics import direction, without_class
from event_recorder.views.series import Series
from event_recorder.views.weights import layout, trained_between, weights_seen

#: What a model that ignores its input gets, by Ignite's class. An accuracy's depends on the labels.
_CHANCE = {"ROC_AUC": 0.5, "R2Score": 0.0, "CohenKappa": 0.0, "MatthewsCorrCoef": 0.0, "PearsonCorrelation": 0.0}


@rule("evaluation-stuck", tables="metric_objects")
def evaluation_does_not_improve(
    run: Evidence, *, fall: float = 0.2, min_steps: int = 64, min_runs: int = 3, margin: float = 0.05
) -> Iterator[Finding]:
    """The training loss fell by a share of `fall` in at least `min_steps` steps, and a metric of an evaluator stayed
    within `margin` of chance or below it. Or in `min_runs` runs or more, a metric never changed at all: a loss, a score
    of 0, or any metric whose evaluator gave the same outputs. A score that is good from the start is fine."""
    for series in run.metric_series:
        evaluation = series.last_run
        if not is_scored(run, evaluation.engine_id) or without_class(series.name) != series.name:
            continue
        course = courses(run).get(training_of(run, evaluation) or evaluation)
        if course is None or course.training.steps < min_steps or course.end > (1 - fall) * course.start:
            continue
        values = series.curve.values[series.curve.seq > run.loss(course.training).seq[len(course.loss) // 2]]
        chance = _chance(run, series, course, margin)
        is_constant = len(set(series.curve.iteration)) >= min_runs and len(set(series.curve.values)) == 1
        if is_constant and _should_have_moved(run, series):
            what = f"was {series.curve.values[0]:.4g} in all {len(series.curve)} runs"
        elif len(values) and chance is not None and np.median(values) <= chance:
            what = f"ended at {values[-1]:.4g}, which is no better than chance"
            if chance > margin and values[-1] < chance / 4:
                what += ". It is far below chance, as when the two sets number their classes differently"
        else:
            continue
        message = f"{course}, but {series.label} {what}."
        at = Row(engine=evaluation.engine, location=evaluation.location)
        yield Finding.warning(evaluation.engine, message, at=at, evidence={**course.numbers(), "values": values[-20:]})


def _chance(run: Evidence, series: Series, course: Course, margin: float) -> float | None:
    """The most that a model without skill would get. None for a metric of which that is not known."""
    engine_id = series.last_run.engine_id
    attached = run.first("metric_objects", engine_id=engine_id, name=series.name) or Row(metric="", better=None)
    if attached.metric in _CHANCE:
        return _CHANCE[attached.metric] + margin
    evaluated = [one for one in passes(run).values() if one.engine_id == engine_id]
    targets = class_losses(run, course.training.engine_id)
    guesses = [
        (label.chance, one.samples) for one in evaluated for path, label in one.labels.items() if path in targets
    ]
    if not guesses or (chance := min(guesses)[0]) == 1:
        return None
    noise = min(margin, 2 * math.sqrt(chance * (1 - chance) / min(guesses)[1]))
    # A metric of the script's own is taken for an accuracy only if it never leaves the level of one at chance.
    is_level = len(series.curve) > 2 and not attached.better and (abs(series.curve.values - chance) <= noise).all()
    return chance + noise if attached.metric == "Accuracy" or is_level else None


def _should_have_moved(run: Evidence, series: Series) -> bool:
    """An accuracy on a small set may well stand still, and a count or a setting always does."""
    evaluation = series.last_run
    value = series.curve.values[0]
    if better := direction(run, evaluation.engine_id, series.name):
        return bool(value > 0) if better == "lower" else bool(value == 0)
    outputs = run.rows("tensors", None, engine_id=evaluation.engine_id, source="output", iteration=1)
    has_floats = any("float" in row.dtype for row in outputs)
    is_unmoved = len(grouped(outputs, "path", "fingerprint", "mean")) == len(grouped(outputs, "path"))
    return has_floats and is_unmoved and value != round(value)


@rule("evaluated-model-not-trained", tables="snapshots metric_objects")
def evaluator_has_other_weights(run: Evidence, *, factor: float = 2) -> Iterator[Finding]:
    """A model was trained, and an evaluator ran another of the same shapes whose weights never changed. It did so again
    after further training; or those are the initial weights, and nothing else was evaluated; or they were never loaded,
    and one of Ignite's metrics is `factor` times worse. A teacher, and a copy of the best epoch's weights, are fine."""
    trained = [row for row in weights_seen(run) if row.trains]
    evaluated = [row for row in weights_seen(run) if not row.trains]
    initial = {rows[0].fingerprint for rows in grouped(trained, "subject_id").values()}
    known = {row.fingerprint for row in trained}
    is_sole = len({row.fingerprint for row in evaluated}) == 1
    for rows in [evaluated] if is_sole else grouped(evaluated, "engine_id").values():
        first = rows[0]
        last = rows[-1]
        is_constant = is_sole or len(grouped(rows, "subject_id", "fingerprint")) == len(grouped(rows, "subject_id"))
        is_apart = grouped(trained, "subject_id").keys().isdisjoint(row.subject_id for row in rows)
        if not (is_constant and is_apart and _has_trained_twin(run, last)):
            continue
        is_outdated = is_sole and any(first.seq < training.seq < last.seq for training in run.trainings)
        is_kept_best = last.fingerprint in known - initial and not is_outdated
        if trained_between(run, first, last) and not is_kept_best:
            runs = len(grouped(rows, "engine_id", "engine_run"))
            what = f"the very same weights in all {runs} runs, while another model of its shapes was trained"
        elif is_sole and last.fingerprint in initial:
            what = "the weights that training began with"
        elif not last.loaded and last.fingerprint not in known and (fall := next(_falls(run, last, factor), None)):
            what = f"weights that were neither trained nor loaded. {fall}"
        else:
            continue
        yield Finding.warning(last.engine, f"{last.engine} ran {last.subject} with {what}.", at=Row(engine=last.engine))


def _has_trained_twin(run: Evidence, evaluated: Row) -> bool:
    """Whether a model of the same shapes had changed in training."""
    earlier = [row for row in weights_seen(run) if row.trains and row.seq < evaluated.seq]
    alike = [row for row in earlier if layout(row.fingerprint) == layout(evaluated.fingerprint)]
    return len(grouped(alike, "subject_id", "fingerprint")) > len(grouped(alike, "subject_id"))


def _falls(run: Evidence, evaluated: Row, factor: float) -> Iterator[str]:
    """The metrics that are so many times worse on this engine than on another evaluator."""
    for (engine_id, name), curve in run.metrics.items():
        own = run.metrics.get((evaluated.engine_id, name))
        if own and engine_id not in run.trainers and (better := direction(run, evaluated.engine_id, name)):
            pair = [own.values[-1], curve.values[-1]]
            low, high = pair if better == "higher" else reversed(pair)
            if high > factor * low >= 0:
                yield f"Its {name} is {own.values[-1]:.4g}, against {curve.values[-1]:.4g} for {run.engines[engine_id]}"


@rule(
    "evaluated-model-not-trained",
    tables="modes.running_mean",
    hint="Copy the buffers along with the parameters, or call torch.optim.swa_utils.update_bn before evaluating.",
)
def batch_norm_never_saw_data(run: Evidence) -> Iterator[Finding]:
    """An evaluator runs a copy of the trained model, such as an average of its weights, whose batch norm still has the
    statistics that it was made with."""
    modes = run.rows("modes", None, pc.field("sensitive_layers") > 0)
    learning = {row.model_id for row in modes if row.acted and row.training_layers == row.sensitive_layers}
    evaluated = grouped((row for row in weights_seen(run) if not row.trains), "subject_id")
    for model_id, (*_, row) in grouped(modes, "model_id").items():
        seen = evaluated.get(model_id, [])
        # An untrained model may be evaluated once for comparison.
        is_meant = len(evaluated) > 1 and len({one.fingerprint for one in seen}) == 1
        if row.running_mean == 0 and learning and seen and not is_meant and _has_trained_twin(run, seen[-1]):
            message = f"{row.engine} runs {row.model} with batch norm that never saw data: its running mean is still 0."
            yield Finding.warning(row.engine, message, at=Row(engine=row.engine))
