"""Training that waits, or slows down. Absolute floors keep a busy machine from raising an alarm."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import IN_ENGINE, EngineRun, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import ITERATION_EVENTS
from event_recorder.text import duration
from event_recorder.views.curves import Floats
from event_recorder.views.runs import engine_names
from event_recorder.views.tables import OUTERMOST, Row
from event_recorder.views.times import handler_costs, waiting

_OUTERMOST = IN_ENGINE & OUTERMOST
#: A busy machine stalls a few fetches, and so raises their mean but not their median. It does not raise it this far
#: above the floor, as workers do that deliver several batches at once after each wait.
_CLEARLY = 5
_TIMES = ["seq", "timestamp", "duration_ns"]


@view
def _loop_seconds(run: Evidence, table: str) -> dict[int, float]:
    """By `engine_id`, for the outermost engines."""
    rows = run.totals(table, ["engine_id"], _OUTERMOST, ns=("duration_ns", "sum"))
    return {row.engine_id: (row.ns or 0) / 1e9 for row in rows}


def _wall_seconds(run: Evidence, engine_id: int | None = None) -> float:
    """Of one outermost engine, or of all. An event lasts as long as its handlers."""
    parts = (_loop_seconds(run, table) for table in ("dataloader_calls", "steps", "events"))
    return sum(seconds for part in parts for owner, seconds in part.items() if engine_id in (None, owner))


@rule("slow-data")
def fetches_take_the_time(
    run: Evidence,
    *,
    share: float = 0.4,
    min_seconds: float = 0.4,
    min_seconds_each: float = 0.004,
    min_batches: int = 8,
) -> Iterator[Finding]:
    """Waiting for batches takes a share of `share` of the run, `min_seconds` s in all and `min_seconds_each` s a batch,
    over at least `min_batches` batches. The longest wait is left out, since workers have to start once."""
    fetches = _OUTERMOST & (pc.field("call") == "next") & (pc.field("status") == "ran")
    for (engine_id,), calls in run.groups("dataloader_calls", ["engine_id"], _TIMES, fetches).items():
        seconds = _own_seconds(run, engine_id, calls)
        steady = seconds.sum() - seconds.max()
        wall = _wall_seconds(run, engine_id)
        if len(seconds) < min_batches or steady < max(min_seconds, share * wall):
            continue
        floor = min_seconds_each * len(seconds)
        if steady >= _CLEARLY * floor or (steady >= floor and np.median(seconds) >= min_seconds_each):
            step = _loop_seconds(run, "steps").get(engine_id, 0) / len(seconds)
            yield Finding.warning(
                engine_names(run)[engine_id],
                f"Waiting for data takes {seconds.sum() / wall:.0%} of the run's {duration(wall)}: on average "
                f"{duration(seconds.mean())} a batch, against {duration(step)} for the step.",
                at=Row(engine=engine_names(run)[engine_id]),
                location=run.run_location(engine_id),
                evidence={"data_s": seconds.sum(), "wall_s": wall, "batches": len(seconds)},
            )


def _own_seconds(run: Evidence, engine_id: int, calls: Row) -> Floats:
    """A wait for the device is never the fault of the call that met it."""
    own: Floats = (calls.duration_ns - waiting(run, engine_id, calls.timestamp, calls.duration_ns)) / 1e9
    return own


def _slow_handlers(run: Evidence, share: float, min_seconds: float, min_seconds_each: float) -> Iterator[Row]:
    """Rows of `handler_costs`, with `median_s`, `wall_s` and `share`."""
    for (engine_id, event, handler_id), cost in handler_costs(run).items():
        if cost.calls < 3 or cost.self_s < max(min_seconds, min_seconds_each * cost.calls / 2):
            continue
        wall = _wall_seconds(run)
        if not wall or cost.self_s < share * wall:
            continue
        calls = run.arrays("handlers", _TIMES, engine_id=engine_id, event=event, handler_id=handler_id, status="ran")
        median_s = float(np.median(_own_seconds(run, engine_id, calls))) if len(calls.seq) else 0.0
        first_calls = calls.seq[:100].tolist()
        trains = any(run.first(table, [], parent_seq=first_calls) for table in ("backward_calls", "optimizer_steps"))
        if median_s >= min_seconds_each and not trains:
            yield Row(**vars(cost), median_s=median_s, wall_s=wall, share=cost.self_s / wall)


def _slow_handler(row: Row, is_fault: bool, remark: str = "") -> Finding:
    return Finding.of(
        "warning" if is_fault else "note",
        row.handler,
        f"{row.handler} on {row.event} takes {row.share:.0%} of the run's {duration(row.wall_s)}. It ran {row.calls} "
        f"times, and its median call took {duration(row.median_s)}.{remark}",
        at=Row(engine=row.engine),
        location=row.location,
        evidence={"self_s": row.self_s, "wall_s": row.wall_s, "calls": row.calls},
    )


@rule("slow-handler")
def iteration_handler_takes_the_time(
    run: Evidence, *, share: float = 0.4, min_seconds: float = 0.4, min_seconds_each: float = 0.004
) -> Iterator[Finding]:
    """A handler of an iteration's event takes a share of `share` of the run, `min_seconds` s in all and
    `min_seconds_each` s a call. A wait for a GPU does not count. On another accelerator, where it cannot be told apart,
    this is a note."""
    for row in _slow_handlers(run, share, min_seconds, min_seconds_each):
        if row.event not in ITERATION_EVENTS:
            continue
        if _uses_accelerator(run) and not run.count("device_times"):
            remark = " It may only be waiting for the device to finish the step; IGNITE_DEV_DEBUG_PROFILE tells."
            yield _slow_handler(row, False, remark)
        else:
            yield _slow_handler(row, True)


@rule("slow-handler")
def epoch_handler_takes_the_time(
    run: Evidence,
    *,
    epoch_share: float = 0.75,
    share: float = 0.4,
    min_seconds: float = 0.4,
    min_seconds_each: float = 0.004,
) -> Iterator[Finding]:
    """Any other handler takes a share of `epoch_share` of the run, with the same floors: `min_seconds` and
    `min_seconds_each`. From `share` it is a note, since a validation loop may well take long."""
    for row in _slow_handlers(run, min(share, epoch_share), min_seconds, min_seconds_each):
        if row.event not in ITERATION_EVENTS:
            yield _slow_handler(row, row.share >= epoch_share)


@rule("slowing-down")
def each_step_takes_longer(
    run: Evidence, *, factor: float = 2, min_seconds_more: float = 0.002, min_steps: int = 128
) -> Iterator[Finding]:
    """On batches that do not grow, the step took longer in every eighth of a run than in the one before, and in the end
    `factor` times as long as at first and `min_seconds_more` s more. The quick steps of each eighth are compared, which
    a busy machine disturbs least. It takes `min_steps` steps."""
    for training in (one for one in run.trainings if one.steps >= max(min_steps, 8)):
        seconds = run.arrays("steps", ["duration_ns"], training.where, status="ran").duration_ns / 1e9
        quick = np.array([np.quantile(part, 0.1) for part in np.array_split(seconds, 8) if len(part)])
        if len(quick) < 8 or quick[-1] < max(factor * quick[0], quick[0] + min_seconds_more):
            continue
        if (np.diff(quick) > 0.25 * np.diff(quick).mean()).all() and _has_steady_batches(run, training):
            yield Finding.warning(
                training.engine,
                f"The step slowed down steadily, from {duration(quick[0])} to {duration(quick[-1])} in "
                f"{training.steps:,} steps, on batches of the same size.",
                at=Row(engine=training.engine, engine_run=training.engine_run),
                location=run.backward_location(training),
                evidence={"first_s": quick[0], "last_s": quick[-1], "steps": training.steps},
            )


def _has_steady_batches(run: Evidence, training: EngineRun) -> bool:
    """They hold arrays, and those of the last quarter's steps are no larger than those of the first."""
    arrays = training.where & (pc.field("source") == "batch") & pc.field("device").is_valid()
    began = training.first_iteration - 1
    stretches = pc.field("iteration") <= began + 16, pc.field("iteration") > began + training.steps * 3 // 4
    first, last = (
        max((math.prod(row.shape) for row in run.rows("tensors", ["shape"], arrays & stretch)), default=0)
        for stretch in stretches
    )
    return 1 < last <= 1.25 * first


def _uses_accelerator(run: Evidence) -> bool:
    holds_memory = run.first("memory", [], pc.field("peak_gpu_bytes") > 0)
    return bool(holds_memory or run.first("tensors", [], pc.field("device") != "cpu"))
