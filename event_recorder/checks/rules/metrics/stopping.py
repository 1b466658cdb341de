"""Runs that stop too soon."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import plural
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.STATE | Channel.OUTPUT
_EFFECTS = ["handler-never-fires"]
_CADENCE_HINT = "Call it once after each validation, on an evaluator that sees the validation data alone."
_SIGN_HINT = "EarlyStopping maximises its score: return the negative of an error, and an accuracy as it is."


@view
def _stops(run: Evidence) -> list[tuple[list[Row], list[Row]]]:
    """For each stopper that stopped: its calls up to then, and the last of them from its best score on."""
    found = []
    for stopper_id, (stop, *_) in grouped(run.rows("stopping_scores", stopped=True), "stopper_id").items():
        calls = run.rows("stopping_scores", None, pc.field("seq") <= stop.seq, stopper_id=stopper_id)
        found.append((calls, calls[-stop.waited - 1 :]))
    return found


def _misfire(run: Evidence, stop: Row, why: str, severity: Severity = "error", **details: Any) -> Finding:
    training = next((one for one in reversed(run.all_trainings) if one.start and one.start.seq < stop.seq), None)
    engine = stop.engine if training is None else training.engine
    details["location"] = details.get("location") or run.attached_at(stop.parent_seq)
    at = Row(engine=engine, iteration=stop.root_iteration)
    return Finding.of(severity, stop.stopper, f"{stop.stopper} stopped {engine}, but {why}.", at=at, **details)


def _was_trained_between(run: Evidence, one: Row, other: Row) -> bool:
    between = (pc.field("seq") > one.seq) & (pc.field("seq") < other.seq)
    return run.first("steps", [], between, engine_id=run.trainers) is not None


@rule("early-stopping-misfire", needs=_NEEDS, tables="stopping_scores", explains=_EFFECTS, hint=_CADENCE_HINT)
def stopper_is_called_twice_for_one_model(run: Evidence) -> Iterator[Finding]:
    """`EarlyStopping` stopped the run, and had been called twice with no training in between. It compared the scores
    of different data, such as the training and the validation set, or one score with itself."""
    for _, waiting in _stops(run) if run.trainings else ():
        if any(not _was_trained_between(run, one, other) for one, other in pairwise(waiting[-64:])):
            why = (
                "it was called again with no training in between, so it compared the scores of different data, or one "
                "score with itself"
            )
            yield _misfire(run, waiting[-1], why, evidence={"scores": [call.score for call in waiting[-8:]]})


@rule("early-stopping-misfire", needs=_NEEDS, tables="stopping_scores", explains=_EFFECTS, hint=_CADENCE_HINT)
def stopper_sees_one_score_again(run: Evidence) -> Iterator[Finding]:
    """It stopped the run on a metric that was not computed anew between its calls, so that it used up its patience
    faster than the validation ran."""
    for _, waiting in _stops(run):
        stop = waiting[-1]
        if stop.score_engine_id is None or not stop.score_source.startswith("metrics."):
            continue
        repeats = sum(
            one.score == other.score and not _was_computed_between(run, one, other)
            for one, other in pairwise(waiting[-64:])
        )
        if repeats:
            name = stop.score_source.removeprefix("metrics.")
            why = f"{name} had not been computed anew for {plural(repeats, 'call')} that it counted"
            yield _misfire(run, stop, why, evidence={"repeats": repeats, "patience": stop.waited})


def _was_computed_between(run: Evidence, one: Row, other: Row) -> bool:
    """Whether the engine that has the metric began an epoch. Its own epochs are all that a handler can write it in."""
    between = (pc.field("seq") > one.seq) & (pc.field("seq") < other.seq)
    return run.first("events", [], between, engine_id=other.score_engine_id, event="EPOCH_STARTED") is not None


def _better(run: Evidence, engine_id: int | None, key: str | None) -> str | None:
    """`lower` or `higher`, if the class of the metric under this state key tells."""
    if not key or not key.startswith("metrics.") or not run.has("metric_objects"):
        return None
    metric = run.first("metric_objects", ["better"], engine_id=engine_id, name=key.removeprefix("metrics."))
    return None if metric is None else metric.better


def _is_still_improving(values: Any, waited: int, sign: int, gain: float) -> bool:
    """Whether the last value is the best of all, and better by this share than the one at which the waiting began."""
    began = values[-waited - 1]
    return bool(sign * values[-1] >= np.nanmax(sign * values) and sign * (values[-1] - began) > gain * abs(began))


def _improving(name: str, values: Any) -> str:
    return f"{name} was still improving: {', '.join(f'{value:.4g}' for value in values[-6:])}"


def _signed_misfire(run: Evidence, calls: list[Row], name: str, values: Any, severity: Severity) -> Finding:
    stop = calls[-1]
    hint = None if stop.maximises else 'With mode="min" it minimises its score: return an error as it is.'
    numbers = {"scores": [call.score for call in calls[-8:]]}
    why = _improving(name, values)
    return _misfire(run, stop, why, severity, location=stop.score_location, hint=hint, evidence=numbers)


@rule("early-stopping-misfire", needs=_NEEDS, tables="stopping_scores", explains=_EFFECTS, hint=_SIGN_HINT)
def score_has_the_wrong_sign(run: Evidence, *, gain: float = 0.01) -> Iterator[Finding]:
    """Its score is one of Ignite's metrics with the wrong sign, so it stopped the run while that was at its best and
    improving by over a share of `gain`."""
    for calls, waiting in _stops(run):
        stop = calls[-1]
        better = _better(run, stop.score_engine_id, stop.score_source)
        wants_higher = stop.maximises != stop.score_negated
        if better is None or wants_higher == (better == "higher"):
            continue
        values = np.array([call.score for call in calls], float) * (-1 if stop.score_negated else 1)
        if _is_still_improving(values, len(waiting) - 1, 1 if better == "higher" else -1, gain):
            yield _signed_misfire(run, calls, stop.score_source.removeprefix("metrics."), values, "error")


@rule("early-stopping-misfire", needs=_NEEDS, tables="stopping_scores", explains=_EFFECTS, hint=_SIGN_HINT)
def score_only_ever_worsens(run: Evidence, *, gain: float = 0.01, min_calls: int = 3) -> Iterator[Finding]:
    """Nothing tells which way its score should go, but in at least `min_calls` calls it only ever got worse, by over a
    share of `gain`, while the training loss fell. It is a warning if the score is a positive number that falls, as an
    error does. Otherwise it is a note, since a model can overfit from its first epoch."""
    for calls, waiting in _stops(run):
        stop = calls[-1]
        if _better(run, stop.score_engine_id, stop.score_source) or len(calls) < min_calls or len(calls) > len(waiting):
            continue
        scores = np.array([call.score for call in calls], float)
        steps = np.diff(scores) * (1 if stop.maximises else -1)
        if (steps < 0).all() and -steps.sum() > gain * abs(scores[0]) and _loss_fell(run, calls[0], stop):
            falls_like_an_error = stop.maximises and (scores > 0).all()
            name = (stop.score_source or "its score").removeprefix("metrics.")
            values = -scores if stop.score_negated else scores
            if falls_like_an_error:
                yield _signed_misfire(run, calls, name, values, "warning")
            else:
                why = f"{name} never once improved while the training loss fell, so check its sign"
                yield _misfire(run, stop, why, "note", location=stop.score_location)


def _loss_fell(run: Evidence, first: Row, last: Row) -> bool:
    """Also true if the loss is not known."""
    for training in run.trainings:
        loss = run.loss(training)
        between = loss.values[(loss.seq > first.seq) & (loss.seq < last.seq)]
        if len(between) >= 2:
            earlier, later = np.array_split(between, 2)
            return bool(later.mean() < earlier.mean())
    return True


@rule(
    "early-stopping-misfire",
    needs=_NEEDS,
    tables=["registrations.roles", "metric_objects"],
    explains=_EFFECTS,
    hint="Check the direction of its comparison: an error improves by falling, and an accuracy by rising.",
)
def own_stopper_ends_an_improving_run(run: Evidence, *, gain: float = 0.01) -> Iterator[Finding]:
    """A handler of your own that keeps a count stopped the run, while the one metric that it reads had improved at each
    of its last calls, by over a share of `gain` in all. One that stops at a target keeps no count."""
    counting = {row.handler_id: row for row in run.registrations if {"count", "stop"} <= set((row.roles or "").split())}
    for stop in run.rows("state_changes", key="should_terminate", handler_id=counting, after_text="True"):
        reads = [row for row in run.accesses if row.handler_id == stop.handler_id and row.access == "read"]
        metrics = [row for row in reads if (row.key or "").startswith("metrics.")]
        if len(metrics) != 1 or not (better := _better(run, metrics[0].target_engine_id, metrics[0].key)):
            continue
        name, sign = metrics[0].key.removeprefix("metrics."), 1 if better == "higher" else -1
        own = {"key": metrics[0].key, "target_engine_id": metrics[0].target_engine_id}
        known = (pc.field("seq") < stop.seq) & pc.field("after_number").is_valid()
        values = run.arrays("state_changes", ["after_number"], known, **own).after_number
        if len(values) >= 3 and (sign * np.diff(values[-3:]) > 0).all() and _is_still_improving(values, 2, sign, gain):
            yield Finding.warning(
                stop.handler,
                f"{stop.handler} stopped {stop.target_engine}, but {_improving(name, values)}.",
                at=Row(engine=stop.target_engine, iteration=stop.root_iteration),
                location=counting[stop.handler_id].location,
                evidence={"values": values[-8:]},
            )
