"""Handlers that read a part of an engine's state which does not mean what they take it for."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import SCALAR_OUTPUT, EngineRun, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import ITERATION_EVENTS, Channel
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.EVENTS | Channel.STATE | Channel.OUTPUT
_ENDS = ("EPOCH_COMPLETED", "COMPLETED")


@view
def _reads(run: Evidence) -> list[tuple[Row, Row]]:
    """Each read of state by a handler, with each registration of that handler."""
    attached = grouped((row for row in run.registrations if row.action == "attached"), "handler_id")
    reads = (row for row in run.accesses if row.access == "read" and row.key)
    return [(read, registration) for read in reads for registration in attached.get(read.handler_id, ())]


@view
def _evaluators(run: Evidence) -> dict[int, list[EngineRun]]:
    return grouped(run.evaluations, "engine_id")


def _first_call(run: Evidence, handler: Row) -> Row | None:
    return run.first("handlers", [], handler_id=handler.handler_id, engine_id=handler.target_engine_id, status="ran")


def _sees_each_iteration(handler: Row, engine_id: int) -> bool:
    return bool(handler.target_engine_id == engine_id and handler.event not in _ENDS)


@rule(
    "wrong-state-read",
    needs=_NEEDS,
    tables="accesses.location",
    explains="early-stopping-misfire",
    hint="state.output is the last batch's alone. Attach a metric, such as Loss or Average, and read state.metrics.",
)
def last_output_stands_for_evaluation(run: Evidence) -> Iterator[Finding]:
    """After an evaluation of several batches, a handler reads the evaluator's `state.output`, which has a number that
    differs from batch to batch. It is a note if there is more than numbers in the output and a metric is taken from
    it too, since the handler may then want a sample to show."""
    for read, handler in _reads(run):
        engine_id = read.target_engine_id
        if read.key != "output" or engine_id not in _evaluators(run) or _sees_each_iteration(handler, engine_id):
            continue
        if not read.location:  # one of Ignite's own
            continue
        evaluation = _evaluators(run)[engine_id][-1]
        values, call = _scalar_outputs(run, evaluation), _first_call(run, handler)
        if call is None or len(set(values)) < 2 or _is_running_total(values):
            continue
        is_averaged = any(
            other.key == "output" and other.target_engine_id == engine_id and _sees_each_iteration(its, engine_id)
            for other, its in _reads(run)
        )
        has_arrays = run.first("tensors", [], evaluation.where & ~SCALAR_OUTPUT, source="output") is not None
        yield Finding.of(
            "note" if is_averaged and has_arrays else "warning",
            read.handler,
            f"{read.handler} reads {read.target_engine}.state.output after a run of {evaluation.steps} batches, and "
            f"gets that of the last one: {values[-1]:.4g}, where their mean is {values.mean():.4g}.",
            at=call,
            location=read.location,
            evidence={"last": values[-1], "mean": values.mean(), "batches": evaluation.steps},
        )


def _scalar_outputs(run: Evidence, evaluation: EngineRun) -> np.ndarray:
    path = run.loss_path(evaluation.engine_id) or ""
    values: np.ndarray = run.arrays("tensors", ["mean"], SCALAR_OUTPUT & evaluation.where, path=path).mean
    return values


def _is_running_total(values: np.ndarray) -> bool:
    """Whether the step itself seems to add up or to average. A sum rises evenly, and a mean settles."""
    changes = np.diff(values)
    third = len(changes) // 3
    is_sum = len(changes) > 1 and changes.min() > values[0] / 10 > 0 and values[-1] > len(values) * values[0] / 2
    is_mean = third >= 2 and abs(changes[-third:]).mean() < 0.45 * abs(changes[:third]).mean()
    return bool(is_sum or is_mean)


@rule(
    "wrong-state-read",
    needs=_NEEDS,
    tables="accesses.location",
    hint="Read the trainer's counter; for a logger, pass global_step_transform=global_step_from_engine(trainer).",
)
def evaluator_epoch_stands_for_trainers(run: Evidence, *, min_runs: int = 2) -> Iterator[Finding]:
    """A handler of yours, or one of Ignite's loggers, reads the `state.epoch` of an evaluator that the trainer ran
    `min_runs` times or more. That is 1 every time."""
    for read, handler in _reads(run):
        runs = [one for one in _evaluators(run).get(read.target_engine_id, ()) if one.nested and one.end]
        if read.key != "epoch" or len(runs) < min_runs or any(one.end and one.end.epoch != 1 for one in runs):
            continue
        is_logger = read.handler == "OutputHandler" and handler.event in _ENDS
        reads_trainer = any(
            other.handler_id == read.handler_id and other.key == "epoch" and other.target_engine_id in run.trainers
            for other, _ in _reads(run)
        )
        if (read.location or is_logger) and not reads_trainer and (call := _first_call(run, handler)):
            yield Finding.warning(
                read.handler,
                f"{read.handler} reads {read.target_engine}.state.epoch, which was 1 in each of its {len(runs)} runs. "
                "It does not follow the trainer's.",
                at=call,
                location=read.location or handler.location,
                evidence={"runs": len(runs)},
            )


@rule(
    "wrong-state-read",
    needs=_NEEDS,
    tables="metric_objects",
    hint="Use RunningAverage for a value in each iteration, or read this one on EPOCH_COMPLETED.",
)
def epoch_metric_is_read_each_iteration(run: Evidence, *, min_reads: int = 2) -> Iterator[Finding]:
    """A handler reads, `min_reads` times or more in an epoch, a metric that its engine computes only when the epoch
    ends. It gets nothing in the first epoch, and the value of the epoch before in each later one."""
    attached = grouped(run.rows("metric_objects"), "engine_id", "name")
    for read, handler in _reads(run):
        engine_id, name = read.target_engine_id, read.key.removeprefix("metrics.")
        metrics = attached.get((engine_id, name), ()) if read.key.startswith("metrics.") else ()
        if not metrics or any(metric.event not in _ENDS for metric in metrics):
            continue
        if handler.target_engine_id != engine_id or handler.event not in ITERATION_EVENTS:
            continue
        in_first_epoch = (pc.field("epoch") == 1) & (pc.field("engine_run") == 1)
        calls = run.rows("handlers", [], in_first_epoch, handler_id=read.handler_id, engine_id=engine_id, status="ran")
        first_set = run.first("state_changes", [], key=read.key, target_engine_id=engine_id)
        early = [call for call in calls if first_set is None or call.seq < first_set.seq]
        if len(early) >= min_reads:
            yield Finding.warning(
                name,
                f"{read.handler} reads {name} on {handler.event}, but {metrics[0].metric} computes it only on "
                f"{metrics[0].event}. It was unset for the first {len(early)} reads, and is an epoch old after that.",
                at=early[0],
                location=metrics[0].location or read.location or handler.location,
                evidence={"reads": len(early)},
            )


@rule("wrong-state-read", needs=_NEEDS, tables="accesses.location", hint="Read the evaluator's state.metrics.")
def trainers_metric_stands_for_evaluators(run: Evidence) -> Iterator[Finding]:
    """A handler runs an evaluator and then reads the trainer's metric, while the evaluator has one of that name and no
    handler reads any of its results."""
    evaluated = [row for row in run.accesses if row.access == "run" and row.target_engine_id in _evaluators(run)]
    for started in evaluated:
        if any(read.target_engine_id == started.target_engine_id and _is_of_metrics(read) for read, _ in _reads(run)):
            continue
        for read, handler in _reads(run):
            name = read.key.removeprefix("metrics.")
            is_own = read.handler_id == started.handler_id and read.target_engine_id in run.trainers
            if (
                is_own
                and read.location
                and {(read.target_engine_id, name), (started.target_engine_id, name)} <= run.metrics.keys()
            ):
                yield Finding.warning(
                    read.handler,
                    f"{read.handler} runs {started.target_engine}, but reads {name} from {read.target_engine}. Nothing "
                    f"reads {started.target_engine}'s own {name}.",
                    at=_first_call(run, handler),
                    location=read.location,
                )


def _is_of_metrics(read: Row) -> bool:
    return bool(read.key.partition(".")[0] == "metrics")


_COPY_HINT = "An engine keeps one state and one dict of metrics for all its runs. Take dict(state.metrics)."


@rule("wrong-state-read", needs=_NEEDS, tables="accesses.location", hint=_COPY_HINT)
def results_are_read_after_the_next_run(run: Evidence) -> Iterator[Finding]:
    """A handler holds on to an evaluator's state or metrics, runs it again on other data, and only then reads them.
    Both results are then those of the second run."""
    for read in (row for row in run.accesses if row.access == "late_read" and row.location and _is_of_metrics(row)):
        starts = [one.start for one in _evaluators(run).get(read.target_engine_id, ()) if one.start and one.nested]
        calls = {call.seq: call for call in run.calls(read.handler_id)}
        twice = (seq for seq, own in grouped(starts, "parent_seq").items() if len(own) > 1 and seq in calls)
        if (seq := next(twice, None)) is not None:
            yield Finding.warning(
                read.handler,
                f"{read.handler} reads {read.target_engine}.state.{read.key} of one run after the next has written "
                "over it, so it gets the later run's value twice.",
                at=calls[seq],
                location=read.location,
            )
