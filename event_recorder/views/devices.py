"""A GPU's time. The host runs ahead of it, so the first call that reads a result waits for the whole step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from event_recorder.views.curves import Floats, Ints
from event_recorder.views.runs import runs_by_key
from event_recorder.views.tables import RUN, Row, Tables, floats, view

_TIMED = pc.field("step_ns").is_valid()
#: The device is the limit in a step if it fell behind by a tenth of the step, or was still busy when the step began.
_IS_BEHIND = (pc.field("lag_ns") * 10 > pc.field("step_ns")) | (pc.field("gap_ns") * 2 < pc.field("host_gap_ns"))


@view
def device_time(tables: Tables) -> Row | None:
    """The outermost engines' seconds on the device, and the `limit`: `device` or `host`. None if none was timed."""
    sums: dict[str, Any] = {name: (f"{name}_ns", "sum") for name in ("step", "backward", "optimizer", "gap")}
    sums |= {"steps": ("seq", "count"), "behind": (pc.coalesce(_IS_BEHIND, pc.scalar(False)), "sum")}
    totals = tables.totals("device_times", RUN, _TIMED, ["lag_ns", "host_gap_ns"], **sums)
    outer = [row for row in totals if not runs_by_key(tables)[row.engine_id, row.engine_run].nested]
    if not outer:
        return None

    def seconds(rows: list[Row], name: str) -> float:
        return float(sum(getattr(row, name) or 0 for row in rows)) / 1e9

    in_nested_steps = seconds(totals, "step") - seconds(outer, "step")
    is_behind = 2 * sum(row.behind for row in outer) > sum(row.steps for row in outer)
    return Row(
        **{f"{name}_s": seconds(outer, name) for name in ("step", "backward", "optimizer")},
        idle_s=max(seconds(outer, "gap") - in_nested_steps, 0),
        limit="device" if is_behind else "host",
    )


@view
def _still_busy(tables: Tables) -> dict[int, tuple[Ints, Ints]]:
    """By `engine_id`: when the host left each step, and until when the device went on with it."""
    columns = ["seq", "timestamp", "gap_ns", "host_gap_ns"]
    found = {}
    for (engine_id,), gaps in tables.groups("device_times", ["engine_id"], columns, pc.field("gap_ns") >= 0).items():
        left = gaps.timestamp - gaps.host_gap_ns
        found[engine_id] = left, left + np.maximum(gaps.host_gap_ns - gaps.gap_ns, 0)
    return found


def waiting(tables: Tables, engine_id: int, begin: Ints, duration: Floats) -> Floats:
    """How many nanoseconds of each call passed while the device was still busy with the engine's step."""
    if not tables.count("device_times") or engine_id not in _still_busy(tables):
        return np.zeros(len(begin))
    left, until = _still_busy(tables)[engine_id]
    step = np.searchsorted(left, begin, "right") - 1
    return np.where(step < 0, 0, np.clip(until[step] - begin, 0, np.nan_to_num(duration)))


def waits_by(tables: Tables, table: str, key: Sequence[str], where: Any) -> pd.DataFrame:
    """The sum of `waiting` over a table's calls, as `wait_ns`. `key` begins with `engine_id`."""
    calls = tables.table(table, [*key, "timestamp", "duration_ns"], where)
    begin = calls.timestamp.astype("int64").to_numpy()
    waits = np.zeros(len(calls))
    for engine_id, own in calls.groupby("engine_id").indices.items():
        waits[own] = waiting(tables, engine_id, begin[own], floats(calls.duration_ns)[own])
    return calls.assign(wait_ns=waits).groupby(list(key), observed=True, as_index=False).wait_ns.sum()
