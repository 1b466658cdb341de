"""Where the time went: in each epoch, in each handler, in each kind of call, and on a GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.schema import BUILTIN_EVENTS
from event_recorder.storage.reader import to_pandas
from event_recorder.views.curves import Floats, Ints
from event_recorder.views.runs import engine_names, registrations, run_calls, runs_by_key
from event_recorder.views.tables import IN_ENGINE, OUTERMOST, RUN, Row, Tables, floats, grouped, view

#: The parts of an engine's time, and the table whose rows make up each. An event lasts as long as its handlers.
PARTS = {"data_s": "dataloader_calls", "step_s": "steps", "handlers_s": "events"}
#: The columns that stand for one handler on one event of one engine.
HANDLER = ("engine_id", "event", "handler_id")
#: When a call began and ended, in nanoseconds. They read the columns `timestamp` and `duration_ns`.
BEGIN = pc.field("timestamp").cast(pa.int64())
END = BEGIN + pc.coalesce(pc.field("duration_ns"), pc.scalar(0))

What = Literal["step", "data", "handler"]
CALL_TABLES: dict[What, str] = {"step": "steps", "data": "dataloader_calls", "handler": "handlers"}


def loop_rows(table: str, engine: str | None) -> Any:
    """A filter for the rows that an engine's loop consists of: by default, those of the outermost engines."""
    if engine is None:
        return OUTERMOST & IN_ENGINE
    own = pc.field("engine") == engine
    return own & pc.field("event").isin(BUILTIN_EVENTS) if table == "events" else own


@view
def epoch_times(tables: Tables, engine: str | None = None) -> pd.DataFrame:
    """The seconds of each epoch by part. `STARTED` counts towards the first epoch, and `COMPLETED` towards the last."""
    run = list(RUN)
    rows = pd.concat([_part_by_epoch(tables, part, engine) for part in PARTS]).dropna(subset=[*run, "epoch"])
    first_epochs = rows[rows.iterations > 0].groupby(run).epoch.min().rename("first_epoch")
    rows["epoch"] = np.maximum(rows.epoch, rows.join(first_epochs, on=run).first_epoch.fillna(0))
    sums = {name: (name, "sum") for name in ("iterations", *PARTS)}
    epochs = rows.groupby([*run, "epoch"]).agg(**sums, begin=("begin", "min"), end=("end", "max")).reset_index()
    wall = (epochs.end - epochs.begin).astype(float) / 1e9
    epochs["other_s"] = (wall - epochs[list(PARTS)].sum(axis=1)).clip(lower=0)
    epochs["wall_s"] = wall
    epochs.insert(0, "engine", epochs.engine_id.map(engine_names(tables)))
    return epochs.sort_values("begin").drop(columns=["begin", "end"]).reset_index(drop=True)


def _part_by_epoch(tables: Tables, part: str, engine: str | None) -> pd.DataFrame:
    """The columns of the other parts are zero, so that the frames add up."""
    table = PARTS[part]
    totals = tables.arrow_totals(
        table,
        [*RUN, "epoch"],
        loop_rows(table, engine),
        using=["timestamp"],
        ns=("duration_ns", "sum"),
        calls=("duration_ns", "count"),
        begin=(BEGIN, "min"),
        end=(END, "max"),
    )
    rows = to_pandas(totals)
    seconds = seconds_by_part(tables, part, rows, [*RUN, "epoch"], loop_rows(table, engine))
    return rows.assign(**seconds, iterations=rows.calls if table == "steps" else 0)


def seconds_by_part(tables: Tables, part: str, totals: pd.DataFrame, key: list[str], where: Any) -> dict[str, Floats]:
    """What the `ns` of one part's totals add to each part: a wait for the device is the step's time."""
    seconds = {name: np.zeros(len(totals)) for name in PARTS}
    seconds[part] = np.nan_to_num(floats(totals.ns)) / 1e9
    if part != "step_s" and tables.count("device_times"):
        waits = totals[key].merge(waits_by(tables, PARTS[part], key, where), "left", key)
        seconds["step_s"] = np.nan_to_num(floats(waits.wait_ns)) / 1e9
        seconds[part] -= seconds["step_s"]
    return seconds


@view
def handler_totals(tables: Tables) -> list[Row]:
    """The number of `calls` and their `ns`, by `engine_id`, `event`, `handler_id` and `status`."""
    return tables.totals(
        "handlers", [*HANDLER, "status"], seq=("seq", "min"), calls=("seq", "count"), ns=("duration_ns", "sum")
    )


@view
def handler_costs(tables: Tables) -> dict[tuple[int, str, int], Row]:
    """By `HANDLER`, the slowest first. `self_s` leaves out the engines that it ran and the events that it fired.

    Neither it nor `total_s` counts a wait for the device.
    """
    by_handler = grouped(handler_totals(tables), *HANDLER)
    first_calls = tables.rows(
        "handlers", [*HANDLER, "handler", "location"], seq=[own[0].seq for own in by_handler.values()]
    )
    inside = _nanoseconds_inside(tables)
    waits = {}
    if tables.count("device_times"):
        waits = waits_by(tables, "handlers", HANDLER, IN_ENGINE).set_index(list(HANDLER)).wait_ns.to_dict()
    found = {}
    for key, (first,) in grouped(first_calls, *HANDLER).items():
        ended = [row for row in by_handler[key] if row.status in ("ran", "raised")]
        total = (sum(row.ns for row in ended) - waits.get(key, 0)) / 1e9
        found[key] = Row(
            engine=engine_names(tables).get(first.engine_id),
            event=first.event,
            handler=first.handler,
            calls=sum(row.calls for row in ended),
            filtered=sum(row.calls for row in by_handler[key] if row.status == "filtered"),
            total_s=total,
            self_s=max(total - inside[key] / 1e9, 0),
            location=first.location,
        )
    return dict(sorted(found.items(), key=lambda item: -item[1].total_s))


def _nanoseconds_inside(tables: Tables) -> Counter[tuple[int, str, int]]:
    """What each handler spent running engines, or in events that it fired."""
    by_call: Counter[int] = Counter()
    began = {}
    for row in run_calls(tables):
        if row.action == "start":
            began[row.engine_id] = row.timestamp
        elif row.parent_seq is not None and row.engine_id in began:
            by_call[row.parent_seq] += row.timestamp - began.pop(row.engine_id)
    # An event takes time only if it has handlers, so most runs need not read the events at all.
    if any(row.event not in BUILTIN_EVENTS for row in registrations(tables)):
        is_fired = ~OUTERMOST & ~pc.field("event").isin(BUILTIN_EVENTS) & (pc.field("duration_ns") > 0)
        for row in tables.totals("events", ["parent_seq"], is_fired, ns=("duration_ns", "sum")):
            by_call[row.parent_seq] += row.ns
    found: Counter[tuple[int, str, int]] = Counter()
    for call in tables.rows("handlers", HANDLER, seq=by_call) if by_call else ():
        found[call.engine_id, call.event, call.handler_id] += by_call[call.seq]
    return found


class Call(NamedTuple):
    """A kind of call, in terms that two runs share."""

    what: What
    engine: str
    event: str | None = None
    handler: str | None = None

    def __str__(self) -> str:
        if self.what == "handler":
            return f"{self.handler} ({self.engine}, {self.event})"
        return f"{'step' if self.what == 'step' else 'data fetch'} ({self.engine})"


@dataclass(frozen=True)
class Times:
    """How long the calls of one kind took, in seconds."""

    calls: int
    total: float
    #: Without the slowest call, if there were several: imports, warm-up or one stall say nothing about the rest.
    mean: float
    median: float
    lower_quartile: float

    @classmethod
    def of(cls, seconds: Floats) -> "Times":
        typical = np.delete(seconds, seconds.argmax()) if len(seconds) > 1 else seconds
        median, lower_quartile = np.quantile(seconds, [0.5, 0.25]).tolist()
        return cls(len(seconds), float(seconds.sum()), float(typical.mean()), median, lower_quartile)


@view
def call_times(tables: Tables) -> dict[Call, Times]:
    found = {}
    for what, table in CALL_TABLES.items():
        by = ["engine", "event", "handler"] if what == "handler" else ["engine"]
        chosen = IN_ENGINE & (pc.field("status") == "ran")
        if what == "data":
            chosen &= pc.field("call") == "next"
        for names, rows in tables.groups(table, by, ["duration_ns"], chosen).items():
            found[Call(what, *names)] = Times.of(rows.duration_ns / 1e9)
    return found


# A GPU's time. The host runs ahead of it, so the first call that reads a result waits for the whole step.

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
