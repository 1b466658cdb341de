"""Handlers that read a part of an engine's state which does not mean what they take it for."""

from collections.abc import Iterator

import numpy as np

from event_recorder.checks import EngineRun, Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.evidence import SCALAR_OUTPUT
from event_recorder.schema import ITERATION_EVENTS
from event_recorder.views.curves import Floats

_ENDS = ("EPOCH_COMPLETED", "COMPLETED")
#: The last third of a running mean changes by less than this share of what its first third does.
_SETTLED = 0.45


@view
def _reads(run: Evidence) -> list[tuple[Row, Row]]:
    """Each read of state by a handler, with each registration of that handler."""
    attached = grouped((row for row in run.registrations if row.action == "attached"), "handler_id")
    reads = (row for row in run.accesses if row.access == "read" and row.key)
    return [(read, registration) for read in reads for registration in attached.get(read.handler_id, ())]


def _first_call(run: Evidence, handler: Row) -> Row | None:
    return run.first("handlers", handler_id=handler.handler_id, engine_id=handler.target_engine_id, status="ran")


@rule(
    "wrong-state-read",
    tables="accesses.location",
    hint="state.output is the last batch's alone. Attach a metric, such as Loss or Average, and read state.metrics.",
)
def last_output_stands_for_evaluation(run: Evidence) -> Iterator[Finding]:
    """After an evaluation of several batches, a handler of yours reads the evaluator's `state.output`, which has a
    number that differs from batch to batch. A running total is fine. So is an output that also has arrays and that a
    metric is taken from, since the handler may then want a sample to show."""
    for engine_id, (evaluation, *_) in grouped(run.evaluations, "engine_id").items():
        reads = [pair for pair in _reads(run) if (pair[0].target_engine_id, pair[0].key) == (engine_id, "output")]
        late = [(read, its) for read, its in reads if its.target_engine_id != engine_id or its.event in _ENDS]
        if not late or (len(late) < len(reads) and _has_arrays(run, evaluation)):
            continue
        path = run.loss_path(engine_id) or ""
        values = run.arrays("tensors", ["mean"], SCALAR_OUTPUT & evaluation.where, path=path).mean
        for read, handler in late:
            is_per_batch = len(set(values)) > 1 and not _is_running_total(values)
            if read.location and is_per_batch and (call := _first_call(run, handler)):
                message = (
                    f"{read.handler} reads {read.target_engine}.state.output after a run of {evaluation.steps} "
                    f"batches, and gets the last one's: {values[-1]:.4g}, where their mean is {values.mean():.4g}."
                )
                yield Finding.warning(read.handler, message, at=call, location=read.location)


def _has_arrays(run: Evidence, evaluation: EngineRun) -> bool:
    return run.first("tensors", [], evaluation.where & ~SCALAR_OUTPUT, source="output") is not None


def _is_running_total(values: Floats) -> bool:
    """Whether the step itself seems to add up or to average. A sum rises evenly, and a mean settles."""
    changes = np.diff(values)
    third = len(changes) // 3
    is_sum = len(changes) > 1 and changes.min() > values[0] / 10 > 0 and values[-1] > len(values) * values[0] / 2
    is_mean = third >= 2 and abs(changes[-third:]).mean() < _SETTLED * abs(changes[:third]).mean()
    return bool(is_sum or is_mean)


@rule("wrong-state-read", hint="Pass global_step_transform=global_step_from_engine(trainer).")
def logger_counts_by_evaluator(run: Evidence, *, min_runs: int = 2) -> Iterator[Finding]:
    """One of Ignite's loggers files its values under the `state.epoch` of an evaluator that the trainer ran `min_runs`
    times or more. That is 1 every time, so all points of the curve coincide."""
    logged = [pair for pair in _reads(run) if (pair[0].handler, pair[0].key) == ("OutputHandler", "epoch")]
    follow_a_trainer = {read.handler_id for read, _ in logged if read.target_engine_id in run.trainers}
    for read, handler in logged:
        nested = [one for one in run.evaluations if one.engine_id == read.target_engine_id and one.nested]
        ends = [one.end.epoch for one in nested if one.end]
        is_stuck = len(ends) >= min_runs and set(ends) == {1} and read.handler_id not in follow_a_trainer
        if is_stuck and handler.event in _ENDS and (call := _first_call(run, handler)):
            message = (
                f"{read.handler} logs at {read.target_engine}'s epoch, which was 1 in each of its {len(ends)} runs."
            )
            yield Finding.warning(read.handler, message, at=call)


@rule("wrong-state-read", tables="metric_objects", hint="Use RunningAverage, or read it on EPOCH_COMPLETED.")
def epoch_metric_is_read_each_iteration(run: Evidence, *, min_reads: int = 2) -> Iterator[Finding]:
    """A handler reads, `min_reads` times or more in an epoch, a metric that its engine computes only when the epoch
    ends. It gets nothing in the first epoch, and the value of the epoch before in each later one."""
    attached = grouped(run.rows("metric_objects"), "engine_id", "name")
    for read, handler in _reads(run):
        engine_id = read.target_engine_id
        metrics = attached.get((engine_id, read.key.partition("metrics.")[2]), [])
        is_each_iteration = handler.target_engine_id == engine_id and handler.event in ITERATION_EVENTS
        if not (metrics and is_each_iteration and all(metric.event in _ENDS for metric in metrics)):
            continue
        calls = run.rows(
            "handlers", [], handler_id=read.handler_id, engine_id=engine_id, engine_run=1, epoch=1, status="ran"
        )
        first_set = run.first("state_changes", [], key=read.key, target_engine_id=engine_id)
        early = [call for call in calls if first_set is None or call.seq < first_set.seq]
        if len(early) >= min_reads:
            metric = metrics[0]
            message = (
                f"{read.handler} reads {metric.name} on {handler.event}, but {metric.metric} computes it only on "
                f"{metric.event}. It was unset for the first {len(early)} reads, and is an epoch old after that."
            )
            yield Finding.warning(metric.name, message, at=early[0], location=metric.location or handler.location)
