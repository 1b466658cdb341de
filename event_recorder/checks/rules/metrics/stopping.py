"""Stoppers that stop too soon, or never could."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pyarrow.compute as pc

from event_recorder.checks import EngineRun, Evidence, Finding, Row, rule, scores, view
from event_recorder.checks.findings import Severity
from event_recorder.text import plural
from event_recorder.views.weights import trained_between


@view
def _stoppers(run: Evidence) -> list[list[Row]]:
    """For each stopper and each outermost run: its calls, up to the one that stopped the run."""
    found: dict[tuple[int, EngineRun], list[Row]] = {}
    for call in run.rows("stopping_scores", None, pc.field("score").is_valid()):
        if own := run.run_of(call):
            calls = found.setdefault((call.stopper_id, own.outermost), [])
            if not calls or not calls[-1].stopped:
                calls.append(call)
    return list(found.values())


def _misfire(run: Evidence, calls: list[Row], what: str, severity: Severity = "error", **details: Any) -> Finding:
    last = calls[-1]
    message = f"{last.stopper} {what}."
    if last.stopped:
        message += " It stopped the run."
    details["location"] = details.get("location") or run.attached_at(last.parent_seq)
    return Finding.of(severity, last.stopper, message, at=last, evidence=scores.latest(calls), **details)


@rule("early-stopping-misfire", tables="stopping_scores")
def stopper_compares_different_data(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """`EarlyStopping` got two scores for the same weights, `min_times` or more or just before it stopped. So it
    compares the scores of different data, such as the training and the validation set, and stops too soon or never."""
    for calls in _stoppers(run):
        pairs = scores.scored_twice(run, calls)
        if len(pairs) >= min_times or any(second.stopped for _, second in pairs):
            yield _misfire(run, calls, scores.two_scores(pairs))


@rule("early-stopping-misfire", tables="stopping_scores")
def stopper_sees_one_score_again(run: Evidence) -> Iterator[Finding]:
    """It stopped the run on a score for which nothing was trained or computed anew between its calls, so that it used
    up its patience faster than the validation ran."""

    def is_old(first: Row, second: Row) -> bool:
        between = (pc.field("seq") > first.seq) & (pc.field("seq") < second.seq)
        computed = run.first("events", [], between, engine_id=second.score_engine_id, event="EPOCH_STARTED")
        is_old_metric = scores.metric_behind([second]) and not computed
        return bool(is_old_metric or (run.trainings and not trained_between(run, first, second)))

    for calls in (calls for calls in _stoppers(run) if calls[-1].stopped):
        waiting = calls[-calls[-1].waited - 1 :][-64:]
        if repeats := sum(first.score == second.score and is_old(first, second) for first, second in pairwise(waiting)):
            yield _misfire(run, calls, f"counted {plural(repeats, 'call')} for which its score had not been renewed")


@rule(
    "early-stopping-misfire",
    tables="stopping_scores",
    hint='Give it the metric as it is, with mode="min" for a loss or an error. Before Ignite 0.5.4, negate those.',
)
def stopper_has_the_wrong_sign(run: Evidence, *, fall: float = 0.1, min_calls: int = 3) -> Iterator[Finding]:
    """Its score is one of Ignite's metrics with the wrong sign, so it takes improvement for stagnation. Any other score
    that is maximised gets a warning if it is positive, was highest at first, and in `min_calls` calls fell by a share
    of `fall` along with the training loss."""
    for calls in _stoppers(run):
        last = calls[-1]
        if wrong := scores.with_wrong_sign(run, calls, last.maximises):
            yield _misfire(run, calls, wrong, location=last.score_location)
        elif last.maximises and scores.falls_like_an_error(run, calls, fall, min_calls):
            what = f"seeks the highest score, which fell from {calls[0].score:.4g} to {last.score:.4g} as the loss did"
            yield _misfire(run, calls, what, "warning", location=last.score_location)


@rule(
    "early-stopping-misfire",
    tables="stopping_scores.had_best",
    hint='Pass reset_engine=trainer to attach(). With a relative threshold, use mode="min" and do not negate a loss.',
)
def stopper_takes_worse_for_better(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """Within one training it forgot its best score, as when each evaluation resets it, or it took a worse score for an
    improvement, as Ignite does with a negative score under a relative threshold. That happened `min_times` or more."""
    for calls in _stoppers(run):
        sign = 1 if calls[0].maximises else -1
        forgotten = sum(not call.had_best for call in calls[1:])
        mistaken = sum(sign * new.score < sign * old.score and not new.waited for old, new in pairwise(calls))
        if forgotten >= max(min_times, len(calls) - 1):
            yield _misfire(run, calls, f"was reset before each of its {len(calls)} calls, so it can never stop the run")
        elif mistaken >= min_times and not forgotten:
            yield _misfire(run, calls, f"took a worse score for an improvement {plural(mistaken, 'time')}")
