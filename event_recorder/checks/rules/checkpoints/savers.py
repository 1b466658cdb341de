"""Savers that keep the wrong weights."""

from collections.abc import Iterator
from dataclasses import replace

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, scores, view
from event_recorder.views.weights import checkpoints


@view
def _savers(run: Evidence) -> list[list[Row]]:
    """For each of Ignite's savers, the times that it was called."""
    return list(grouped((row for row in checkpoints(run) if row.saver_id is not None), "saver_id").values())


def _scored(run: Evidence) -> list[list[Row]]:
    return [calls for calls in _savers(run) if len(calls) > 1 and all(row.score is not None for row in calls)]


@rule("wrong-checkpoint-kept", tables="checkpoints", hint="Give a saver the negative of a loss or an error.")
def saver_has_the_wrong_sign(run: Evidence, *, fall: float = 0.1, min_calls: int = 3) -> Iterator[Finding]:
    """A saver's score is one of Ignite's metrics with the wrong sign, so it keeps the worst weights. Any other score
    gets a warning if it is positive, was highest at first, and in `min_calls` calls fell by a share of `fall` along
    with the training loss."""
    for calls in _scored(run):
        kept = max(calls, key=lambda row: row.score)
        best = min(calls, key=lambda row: row.score)
        wrong = scores.with_wrong_sign(run, calls, maximises=True)
        if wrong or scores.falls_like_an_error(run, calls, fall, min_calls):
            _, name = scores.metric_behind(calls) or (None, kept.score_name or "score")
            message = (
                f"{kept.saver} {wrong or 'seeks the highest score, which fell as the training loss did'}. It kept "
                f"{kept.file} with {abs(kept.score):.4g}, though iteration {best.root_iteration} had "
                f"{abs(best.score):.4g}."
            )
            finding = Finding.warning(
                name, message, at=kept, location=kept.score_location, evidence=scores.latest(calls)
            )
            if kept.score_negated:
                finding = replace(finding, hint="A saver keeps the highest score: give it this metric as it is.")
            yield replace(finding, severity="error") if wrong else finding


@rule(
    "wrong-checkpoint-kept",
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
            source = f"{run.engines[row.score_engine_id]}.state.{row.score_source}"
            message = f"{row.saver} ranks its files by {source}, which is that of one batch."
            yield Finding.warning(row.saver, message, at=row, location=row.score_location)


@rule("wrong-checkpoint-kept", tables="checkpoints", hint="Attach it to an evaluator of the validation data alone.")
def saver_compares_different_data(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """`min_times` or more, a saver got two scores for the same weights, as when one evaluator runs on both the
    training and the validation data. The easier data then decides."""
    for calls in _scored(run):
        if len(pairs := scores.scored_twice(run, calls)) >= min_times:
            _, second = pairs[0]
            message = f"{second.saver} {scores.two_scores(pairs)}."
            yield Finding.warning(second.saver, message, at=second, evidence=scores.latest(calls))


@rule(
    "wrong-checkpoint-kept",
    tables="checkpoints",
    hint="Give it a score, or the trainer's iteration as its global step: lambda *_: trainer.state.iteration.",
)
def global_step_stands_still(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """A saver with no score keeps the files with the highest global step. That had not risen, so it refused the last
    weights, `min_times` or more. An evaluator's counters are the same after each of its runs."""
    for calls in _savers(run):
        last = next((row for row in reversed(calls) if row.action == "saved"), None)
        if last is None or calls[-1].score is not None:
            continue
        refused = [row for row in calls if row.seq > last.seq and row.root_iteration != last.root_iteration]
        if len(refused) >= min_times:
            message = (
                f"{last.saver} has no score, and its global step stood still. It kept {last.file} from iteration "
                f"{last.root_iteration} and refused {len(refused)} later ones."
            )
            yield Finding.error(last.saver, message, at=refused[0], evidence={"refused": len(refused)})
