"""The scores by which savers and stoppers judge a model. Each function takes the calls of one of them."""

from itertools import pairwise

import numpy as np

from event_recorder.checks.courses import loss_fell
from event_recorder.checks.evidence import Evidence
from event_recorder.text import plural
from event_recorder.views.metrics import direction
from event_recorder.views.tables import Row, grouped
from event_recorder.views.weights import trained_between, weights_seen


def metric_behind(calls: list[Row]) -> tuple[int, str] | None:
    """The engine and the metric that the score always equals, but for its sign. A zero equals too much to tell."""
    sources = {(call.score_engine_id, call.score_source or "") for call in calls if call.score}
    if len(sources) != 1:
        return None
    engine_id, source = sources.pop()
    return (engine_id, source.removeprefix("metrics.")) if source.startswith("metrics.") else None


def with_wrong_sign(run: Evidence, calls: list[Row], maximises: bool) -> str | None:
    """If the score is one of Ignite's metrics the wrong way round, the words for that."""
    metric = metric_behind(calls)
    if metric is None or len({call.score for call in calls}) < 2 or not (better := direction(run, *metric)):
        return None
    seeks_highest = maximises != any(call.score_negated for call in calls)
    if seeks_highest == (better == "higher"):
        return None
    return f"seeks the {'highest' if seeks_highest else 'lowest'} {metric[1]}, which is better when {better}"


def falls_like_an_error(run: Evidence, calls: list[Row], fall: float, min_calls: int) -> bool:
    """Whether a score of unknown direction is positive, was highest at first, and fell along with the training loss."""
    metric = metric_behind(calls)
    scores = np.array([call.score for call in calls], float)
    if len(calls) < min_calls or (metric and direction(run, *metric)):
        return False
    has_fallen = scores.argmax() <= len(scores) // 4 and 0 < scores.min() <= scores[-1] < (1 - fall) * scores.max()
    return bool(has_fallen) and any(loss_fell(run, one) for one in run.trainings if one.seq < calls[-1].seq)


def scored_twice(run: Evidence, calls: list[Row]) -> list[tuple[Row, Row]]:
    """Two different scores for the same weights, once for each point of a training at which that happened."""
    seen = grouped(weights_seen(run), "engine_id", "engine_run")

    def weights_at(call: Row) -> set[str]:
        return {row.fingerprint for row in seen.get((call.engine_id, call.engine_run), ())}

    found: dict[int, tuple[Row, Row]] = {}
    for first, second in pairwise(calls):
        evaluation = run.run_of(second)
        is_in_training = evaluation is not None and evaluation.outermost.engine_id in run.trainers
        is_same_model = not trained_between(run, first, second) and weights_at(first) == weights_at(second)
        if is_in_training and is_same_model and first.score != second.score:
            found[second.root_iteration] = first, second
    return list(found.values())


def latest(calls: list[Row]) -> dict[str, list[float]]:
    """A finding's evidence."""
    return {"scores": [call.score for call in calls[-20:]]}


def two_scores(pairs: list[tuple[Row, Row]]) -> str:
    """The words for what `scored_twice` found."""
    first, second = pairs[0]
    return (
        f"was given two scores for the same weights {plural(len(pairs), 'time')}, first {first.score:.4g} and "
        f"{second.score:.4g}, so it compares results on different data"
    )
