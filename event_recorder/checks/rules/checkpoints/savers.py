"""Savers that keep the wrong weights."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from event_recorder.analysis.checkpoints import surviving
from event_recorder.checks.evidence import Curve, Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.EVENTS | Channel.OUTPUT
_BEST = re.compile(r"(?<![a-z])best", re.IGNORECASE)


@view
def checkpoints(run: Evidence) -> list[Row]:
    return run.rows("checkpoints")


@view
def model_loads(run: Evidence) -> list[Row]:
    return run.rows("state_loads", role="model")


@view
def weight_snapshots(run: Evidence) -> list[Row]:
    return [row for row in run.rows("snapshots", kind="weights") if row.fingerprint]


def layout(fingerprint: str) -> str:
    """The part of a fingerprint that is equal for models of one architecture."""
    return fingerprint.partition("-")[0]


@view
def _decisions(run: Evidence) -> list[list[Row]]:
    """For each of Ignite's savers, the times that it was called."""
    return list(grouped((row for row in checkpoints(run) if row.saver_id is not None), "saver_id").values())


@view
def _scored(run: Evidence) -> list[list[Row]]:
    return [calls for calls in _decisions(run) if len(calls) > 1 and all(row.score is not None for row in calls)]


@view
def _better(run: Evidence) -> dict[tuple[int, str], str]:
    """`lower` or `higher`, by a metric's `engine_id` and name."""
    return {(row.engine_id, row.name): row.better for row in run.rows("metric_objects") if row.better}


def _metric_behind(calls: list[Row]) -> tuple[int, str] | None:
    """The metric that a saver's score always equals, but for its sign. A zero has no sign and equals too much."""
    sources = {(row.score_engine_id, row.score_source) for row in calls if row.score}
    engine_id, source = sources.pop() if len(sources) == 1 else (None, None)
    return (
        (engine_id, source.removeprefix("metrics.")) if engine_id and source and source.startswith("metrics.") else None
    )


def _score_line(row: Row) -> str | None:
    location: str | None = row.score_location or row.location
    return location


def _worst_kept(calls: list[Row], name: str, what_shows: str) -> tuple[str, str, Row]:
    kept, best = max(calls, key=lambda row: row.score), min(calls, key=lambda row: row.score)
    message = (
        f"{kept.saver} keeps the highest score, and {what_shows}. It kept {kept.file} with {name} "
        f"{abs(kept.score):.4g}, though iteration {best.root_iteration} had {abs(best.score):.4g}."
    )
    return name, message, kept


_SIGN_HINT = "A saver keeps the highest score: give it the negative of a loss or an error, and an accuracy as it is."


@rule("wrong-checkpoint-kept", needs=_NEEDS, tables="checkpoints", hint=_SIGN_HINT)
def score_has_wrong_sign(run: Evidence) -> Iterator[Finding]:
    """A saver's score is one of Ignite's metrics with the wrong sign, such as a `Loss` as it is or a negated
    `Accuracy`, so it keeps the worst weights."""
    for calls in _scored(run):
        metric = _metric_behind(calls)
        if metric not in _better(run) or len({row.score for row in calls}) < 2:
            continue
        better, is_negated = _better(run)[metric], any(row.score_negated for row in calls)
        if is_negated == (better == "higher"):
            score = f"{'the negative of ' if is_negated else ''}{metric[1]}"
            name, message, kept = _worst_kept(calls, metric[1], f"its score is {score}, which is better when {better}")
            yield Finding.error(name, message, at=kept, location=_score_line(kept), evidence=_scores(calls))


def _scores(calls: list[Row]) -> dict[str, object]:
    return {"scores": [row.score for row in calls[-20:]]}


@rule("wrong-checkpoint-kept", needs=_NEEDS, tables="checkpoints", hint=_SIGN_HINT)
def score_falls_as_training_improves(run: Evidence, *, fall: float = 0.1, min_calls: int = 3) -> Iterator[Finding]:
    """A saver's score, of which it is not known which way is better, was highest at first and fell by `fall` of itself
    while the training loss fell too. A negative score gives only a note: so looks a model that overfits at once."""
    for calls in _scored(run):
        metric, scores = _metric_behind(calls), np.array([row.score for row in calls])
        if metric in _better(run) or len(calls) < min_calls or not _training_loss_fell(run, calls):
            continue
        if scores.argmax() <= len(scores) // 4 and scores[-1] < scores.max() - fall * abs(scores.max()):
            name = metric[1] if metric else calls[0].score_name or "score"
            name, message, kept = _worst_kept(calls, name, "its score fell as the training loss did")
            severity: Severity = "warning" if scores.min() > 0 else "note"
            yield Finding.of(severity, name, message, at=kept, location=_score_line(kept), evidence=_scores(calls))


def _training_loss_fell(run: Evidence, calls: list[Row]) -> bool:
    for training in run.trainings:
        loss = run.loss(training)
        values = loss.values[loss.seq < calls[-1].seq]
        third = len(values) // 3
        if third and values[-third:].mean() < values[:third].mean():
            return True
    return False


@rule(
    "wrong-checkpoint-kept",
    needs=_NEEDS,
    tables="checkpoints",
    explains="wrong-state-read",
    hint="Score by a metric over the validation data, such as Loss attached to the evaluator.",
)
def score_is_one_batch(run: Evidence) -> Iterator[Finding]:
    """A saver's score is a step's output, so it keeps the weights that happened to meet an easy batch."""
    for calls in _scored(run):
        row = calls[0]
        has_batches = any(one.engine_id == row.score_engine_id and (one.epoch_length or 0) > 1 for one in run.runs)
        if has_batches and all((call.score_source or "").startswith("output") for call in calls):
            engine = run.engines[row.score_engine_id]
            yield Finding.warning(
                row.saver,
                f"{row.saver} ranks its files by {engine}.state.{row.score_source}, which is that of one batch.",
                at=row,
                location=_score_line(row),
                evidence=_scores(calls),
            )


@rule("wrong-checkpoint-kept", needs=_NEEDS, tables="checkpoints", hint="Attach the saver to the evaluator.")
def score_is_the_trainers_metric(run: Evidence) -> Iterator[Finding]:
    """A saver's score is a metric of the trainer, while an evaluator has one of the same name by which no saver goes.
    The weights that fit the training data best are kept."""
    sources = {_metric_behind(calls): calls for calls in _scored(run)}
    for metric, calls in sources.items():
        if metric is None or metric[0] not in run.trainers:
            continue
        engine_id, name = metric
        others = [key for key in run.metrics if key[1] == name and key[0] not in run.trainers]
        is_computed = run.first("metric_objects", [], engine_id=engine_id, name=name) is not None  # and not copied
        if others and is_computed and not sources.keys() & others:
            yield Finding.warning(
                name,
                f"{calls[0].saver} goes by {run.engines[engine_id]}'s {name}, which is measured on the training data, "
                f"and not by {run.engines[others[0][0]]}'s.",
                at=calls[0],
                location=calls[0].location,
                evidence=_scores(calls),
            )


@rule(
    "wrong-checkpoint-kept",
    needs=_NEEDS,
    tables="checkpoints",
    hint="Attach the saver to an evaluator that sees the validation data alone.",
)
def scores_come_from_different_data(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """`min_times` or more, a saver got two scores for the same weights, as when one evaluator runs on both the
    training and the validation data. The easier data then decides."""
    for calls in _scored(run):
        pairs = [(a, b) for a, b in pairwise(calls) if a.root_iteration == b.root_iteration and a.score != b.score]
        pairs = [(a, b) for a, b in pairs if _is_nested(run, b) and _weights_at(run, a) == _weights_at(run, b)]
        if len(pairs) >= min_times:
            first, second = pairs[0]
            yield Finding.warning(
                second.saver,
                f"{second.saver} was given two scores for the same weights {plural(len(pairs), 'time')}, first "
                f"{first.score:.4g} and {second.score:.4g}, so it compares results on different data.",
                at=second,
                location=second.location,
                evidence=_scores(calls),
            )


def _is_nested(run: Evidence, row: Row) -> bool:
    engine_run = run.run_of(row)
    return engine_run is not None and engine_run.nested


@view
def _weights_by_run(run: Evidence) -> dict[tuple[int, int], set[str]]:
    runs = grouped(weight_snapshots(run), "engine_id", "engine_run")
    return {key: {row.fingerprint for row in rows} for key, rows in runs.items()}


def _weights_at(run: Evidence, row: Row) -> set[str] | None:
    return _weights_by_run(run).get((row.engine_id, row.engine_run))


@rule(
    "wrong-checkpoint-kept",
    tables="checkpoints",
    hint="Give it a score, or global_step_transform=global_step_from_engine(trainer).",
)
def saver_counts_by_evaluator(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """A saver with no score keeps the files with the highest iteration. An evaluator's is the same after each run, so
    a saver on one refuses all later weights. It did so `min_times` or more."""
    for calls in _decisions(run):
        saved = [row for row in calls if row.action == "saved"]
        if not saved or calls[-1].score is not None:
            continue
        last = saved[-1]
        refused = [row for row in calls if row.seq > last.seq and row.root_iteration != last.root_iteration]
        if len(refused) >= min_times:
            yield Finding.error(
                last.saver,
                f"{last.saver} has no score and goes by {last.engine}'s counter, which starts again in each run. It "
                f"kept {last.file} from iteration {last.root_iteration} and refused {len(refused)} later ones.",
                at=refused[0],
                location=last.location,
                evidence={"refused": len(refused)},
            )


@rule(
    "wrong-checkpoint-kept",
    tables="checkpoints",
    hint="Let each file have a name of its own, or keep one file (n_saved=1) with one saver, and restore that saver.",
)
def better_file_is_overwritten(run: Evidence) -> Iterator[Finding]:
    """A file was written over with weights that score worse, and no file as good is left."""
    saves = [row for row in checkpoints(run) if row.action == "saved" and row.score is not None]
    kept = [row for row in surviving(checkpoints(run)).values() if row.score is not None]
    for own in grouped(saves, "folder", "file", "score_name").values():
        last = own[-1]
        rivals = [row for row in own if _is_same_training(run, row, last)]
        best = max(rivals, key=lambda row: row.score)
        is_kept = any(row.score_name == best.score_name and row.score >= best.score for row in kept)
        if best.score > last.score and not is_kept:
            yield Finding.error(
                last.file,
                f"{last.file} held the weights of iteration {best.root_iteration} with a score of {best.score:.4g}, "
                f"and was written over. It is left with a score of {last.score:.4g}.",
                at=next(row for row in own if row.seq > best.seq),
                location=last.location,
                evidence=_scores(own),
            )


def _is_same_training(run: Evidence, earlier: Row, later: Row) -> bool:
    """False if training began afresh between them, as for the next fold or trial."""
    starts = (training.start for training in run.trainings if training.start and not training.nested)
    return not any(earlier.seq < start.seq < later.seq and not start.iteration for start in starts)


@rule(
    "wrong-checkpoint-kept",
    needs=_NEEDS,
    tables="checkpoints",
    hint="Save only when the validation metric improves: give the saver a score_name or a score_function.",
)
def file_called_best_is_not(run: Evidence, *, margin: float = 0.02) -> Iterator[Finding]:
    """A file with `best` in its name was saved with no score, and other weights beat its own by `margin` on every
    metric of an evaluator. The name is taken as the statement of what the file is meant to hold."""
    for (_, file), saved in surviving(checkpoints(run)).items():
        if saved.score is not None or not _BEST.search(file or ""):
            continue
        own = [row for row in checkpoints(run) if row.action == "saved" and row.location == saved.location]
        engine_ids = {engine_id for engine_id, _ in _better(run)}
        verdicts = [verdict for engine_id in engine_ids if (verdict := _beaten(run, engine_id, saved, margin))]
        beaten = [verdict for verdict in verdicts if verdict.by]
        # One that is saved on a condition may have been chosen by another evaluator, or by a number that we cannot see.
        is_unconditional = (len(own) == 1 and saved.engine is None) or any(len(own) >= v.evaluations for v in beaten)
        is_poor = len(beaten) == len(verdicts) and all(verdict.is_in_worse_half for verdict in beaten)
        if beaten and (is_unconditional or is_poor):
            yield Finding.warning(
                file,
                f"{file} was saved with no score, and does not hold the best weights: {beaten[0].by}.",
                at=saved,
                location=saved.location,
                evidence={"saves": len(own), "evaluations": beaten[0].evaluations},
            )


def _beaten(run: Evidence, engine_id: int, saved: Row, margin: float) -> Row | None:
    """How the saved weights did among an evaluator's runs. `by` is empty unless another run did better in all."""
    curves = {name: curve for (own, name), curve in run.metrics.items() if own == engine_id}
    curves = {name: curve for name, curve in curves.items() if (engine_id, name) in _better(run)}
    if engine_id in run.trainers or len({len(curve) for curve in curves.values()}) != 1:
        return None
    first = next(iter(curves.values()))
    own = _evaluation_of(run, engine_id, first, saved)
    if own is None or len(set(first.iteration)) < len(first):  # it ran on several sets of data
        return None
    signs = [1 if _better(run)[engine_id, name] == "higher" else -1 for name in curves]
    merits = np.array([sign * curve.values for sign, curve in zip(signs, curves.values(), strict=True)])
    gains = merits - merits[:, [own]]
    winners = np.flatnonzero((gains > margin * abs(merits[:, [own]])).all(axis=0))
    verdict = Row(by="", evaluations=len(first), is_in_worse_half=2 * len(winners) >= len(first))
    if len(winners):
        best = winners[gains[0, winners].argmax()]
        values = (f"{name} {c.values[own]:.4g} against {c.values[best]:.4g}" for name, c in curves.items())
        verdict.by = f"it has {listing(values)} at iteration {first.iteration[best]}"
    return verdict


def _evaluation_of(run: Evidence, engine_id: int, curve: Curve, saved: Row) -> int | None:
    """The position in the curve of the evaluation of the saved weights."""
    held = (saved.weights or "").split()
    for row in weight_snapshots(run):
        if row.engine_id == engine_id and row.fingerprint in held and row.seq < curve.seq[-1]:
            return int(np.searchsorted(curve.seq, row.seq))
    return None


@rule(
    "wrong-checkpoint-kept",
    needs=Channel.EVENTS | Channel.STATE,
    tables="state_loads",
    hint="state_dict() refers to the live weights. Keep copy.deepcopy(model.state_dict()).",
)
def kept_state_is_not_a_copy(run: Evidence) -> Iterator[Finding]:
    """A trained model was given back its own `state_dict`, which was kept without a copy and has changed along with
    it. The load does nothing, and the last weights stay."""
    trained = {row.fingerprint for row in weight_snapshots(run) if row.moment == "run_end" and is_training(run, row)}
    for load in model_loads(run):
        if load.aliased and load.weights_after in trained:
            yield Finding.error(
                load.target,
                f"The state that was loaded into {load.target} is its own live weights and not a copy, so the load "
                "changed nothing and the model keeps the weights of the last iteration.",
                at=load,
                location=load.location,
            )


def is_training(run: Evidence, row: Row) -> bool:
    return row.engine_id in run.trainers
