"""DataFrames with a row for each iteration, epoch, handler, rank, parameter or layer."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from event_recorder.errors import SettingError
from event_recorder.schema import ITERATION_EVENTS, TABLES
from event_recorder.storage.read.query import Filters
from event_recorder.storage.reader import Reader, to_pandas
from event_recorder.text import nearest
from event_recorder.views import incidents as incident_views
from event_recorder.views.gradients import gradient_norm
from event_recorder.views.losses import loss
from event_recorder.views.optimizers import rate
from event_recorder.views.runs import engine_names, runs_by_key
from event_recorder.views.tables import RUN, Tables, each_process, floats
from event_recorder.views.times import HANDLER, PARTS, epoch_times, handler_costs, loop_rows, seconds_by_part, waiting

#: The columns that tell one step from every other. Any table can be joined to `iterations` on them.
ITERATION_KEY = ["process", *RUN, "iteration"]

_STATISTICS = ["mean_s", "std_s", "min_s", "median_s", "p99_s", "max_s"]
_HANDLER_TYPES = {"calls": int, "filtered": int, "total_s": float, "self_s": float}
_HANDLER_TYPES |= dict.fromkeys(_STATISTICS, float) | {"slowest_iteration": pd.Int64Dtype()}
_PLACE = ["process", "global_rank", "engine", *RUN, "epoch", "iteration"]
_PARAMETER_STEP = [*_PLACE, "optimizer", "optimizer_id", "model", "parameter"]


def _per_process(recording: Reader, frame_of: Callable[[Tables], pd.DataFrame], engine: str | None) -> pd.DataFrame:
    """The frames of all processes, with `process` and `global_rank` in front."""
    processes = each_process(recording)
    _require_engine(processes, engine)
    frames = []
    for tables in processes:
        frame = frame_of(tables).copy()
        frame.insert(0, "process", tables.manifest.process)
        frame.insert(1, "global_rank", tables.manifest.global_rank)
        frames.append(frame)
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def _require_engine(processes: list[Tables], engine: object) -> None:
    if engine is None:
        return
    known = {name for tables in processes for name in engine_names(tables).values()}
    if not isinstance(engine, str):
        raise SettingError(f"an engine is given by its name, not as a {type(engine).__name__}. {nearest('', known)}")
    if engine not in known:
        raise SettingError(f"no engine is called {engine!r}. {nearest(engine, known)}")


def iterations(recording: Reader, engine: str | None = None) -> pd.DataFrame:
    """One row for each iteration of the outermost engines, or of the one named. Join it on `ITERATION_KEY`.

    `lr` is that of the first parameter group to step, and `grad_norm` covers all the optimizers that stepped.
    On a GPU, `device_s` is the step's time there, and a wait for it counts towards `step_s`.
    """
    return _per_process(recording, lambda tables: _iterations(tables, engine), engine)


def _iterations(tables: Tables, engine: str | None) -> pd.DataFrame:
    key = [*RUN, "iteration"]
    rows = tables.table("steps", [*key, "epoch", "timestamp"], loop_rows("steps", engine))
    rows.insert(0, "engine", rows.engine_id.map(engine_names(tables)))
    iteration = floats(rows.iteration)
    positions_by_run = rows.groupby(list(RUN)).indices
    for column, curve_of in {"loss": loss, "lr": rate, "grad_norm": gradient_norm}.items():
        values = np.full(len(rows), np.nan)
        for run, positions in positions_by_run.items():
            values[positions] = curve_of(tables, runs_by_key(tables)[run]).at(iteration[positions])
        rows[column] = values
    rows[list(PARTS)] = 0.0
    for part, table in PARTS.items():
        chosen = loop_rows(table, engine)
        if table == "events":
            chosen &= pc.field("event").isin(sorted(ITERATION_EVENTS))
        totals = to_pandas(tables.arrow_totals(table, key, chosen, ns=("duration_ns", "sum")))
        for name, seconds in seconds_by_part(tables, part, rows[key].merge(totals, "left", key), key, chosen).items():
            rows[name] += seconds
    if tables.count("device_times"):
        on_device = to_pandas(tables.arrow_totals("device_times", key, ns=("step_ns", "sum")))
        rows["device_s"] = floats(rows[key].merge(on_device, "left", key).ns) / 1e9
    return rows


def incidents(recording: Reader) -> pd.DataFrame:
    """One row for each step that raised, turned non-finite, or whose loss or gradient norm leapt.

    `kind` is `error`, `non-finite` or `spike`. `quantity` names the first number that went wrong, with its `value`
    and its `usual` level. `indices` are those of the batch's samples in the data set, and `saved` is the saved step.
    """
    return _per_process(recording, _incidents, None)


def _incidents(tables: Tables) -> pd.DataFrame:
    rows = [
        vars(one.at) | {"kind": one.kind, "indices": one.indices, "saved": one.saved and one.saved.path}
        for one in incident_views.incidents(tables)
    ]
    columns = ["engine", *RUN, "epoch", "iteration", "kind", "quantity", "value", "usual", "indices", "saved"]
    return pd.DataFrame(rows, columns=columns).astype({"value": float, "usual": float})


def time_breakdown(recording: Reader, engine: str | None = None) -> pd.DataFrame:
    """Seconds in each epoch: `data_s`, `step_s`, `handlers_s` and `other_s`, which add up to `wall_s`.

    It covers the outermost engines, so that an evaluator counts once, as the handler that runs it. Name an `engine`
    to look inside that one. `STARTED` counts towards the first epoch, and `COMPLETED` towards the last.
    """
    return _per_process(recording, lambda tables: epoch_times(tables, engine), engine)


def handler_times(recording: Reader) -> pd.DataFrame:
    """Each handler on each event, the slowest first. `self_s` leaves out the engines it ran and the events it fired."""
    times = _per_process(recording, _handler_times, None)
    return times.sort_values("total_s", ascending=False, kind="stable", ignore_index=True)


def _handler_times(tables: Tables) -> pd.DataFrame:
    columns = ["timestamp", "duration_ns", "iteration"]
    ended = tables.groups("handlers", HANDLER, columns, pc.field("status").isin(["ran", "raised"]))
    rows = []
    for key, cost in handler_costs(tables).items():
        row = {**vars(cost), "engine_id": key[0], "handler_id": key[2]}
        if calls := ended.get(key):
            seconds = (calls.duration_ns - waiting(tables, key[0], calls.timestamp, calls.duration_ns)) / 1e9
            statistics = [seconds.mean(), seconds.std(), *np.quantile(seconds, [0, 0.5, 0.99, 1])]
            row |= dict(zip(_STATISTICS, statistics, strict=True))
            row["slowest_iteration"] = calls.iteration[seconds.argmax()]
        rows.append(row)
    columns = ["engine", "event", "handler", *_HANDLER_TYPES, "location", "engine_id", "handler_id"]
    return pd.DataFrame(rows, columns=columns).astype(_HANDLER_TYPES)


def stragglers(recording: Reader) -> pd.DataFrame:
    """Each rank's seconds by part, and how often and by how much it was the last to reach a step.

    The ranks wait for each other inside the step, so step time hides a straggler; `late_s` shows it. It is the time
    between a rank's steps beyond the quickest rank's, summed over iterations, and needs no shared clock.
    """
    reader = recording.pinned()
    ranks = time_breakdown(reader).groupby("global_rank")[["iterations", *PARTS, "wall_s"]].sum()
    columns = ["global_rank", "engine", *RUN, "iteration", "timestamp", "duration_ns"]
    steps = reader.table("steps", columns, loop_rows("steps", None))
    previous = steps.groupby(["global_rank", *RUN])[["timestamp", "duration_ns"]].shift()
    steps["gap"] = (steps.timestamp - previous.timestamp).dt.total_seconds() - previous.duration_ns.astype(float) / 1e9
    # Each process numbers its own engines, and rank 0 often has more, so they are paired by name and order.
    steps["nth"] = steps.groupby(["global_rank", "engine"], observed=True).engine_id.rank("dense")
    moment = ["engine", "nth", "engine_run", "iteration"]
    gaps = steps.pivot_table(index=moment, columns="global_rank", values="gap", observed=True).dropna()
    ranks["late_s"] = gaps.sub(gaps.min(axis=1), axis=0).sum()
    ranks["last_share"] = gaps.eq(gaps.max(axis=1), axis=0).mean()
    return ranks.sort_values("late_s", ascending=False).reset_index()


def gradient_flow(recording: Reader, filters: Filters = None) -> pd.DataFrame:
    """Each parameter's gradient at each step. `rms`, the norm for each element, compares layers of any size."""
    columns = [*_PARAMETER_STEP, "numel", "has_grad", "norm", "max_abs", "nonfinite"]
    rows = recording.pinned().table("grad_stats", columns, filters)
    return rows.assign(rms=gradient_rms(rows))


def gradient_rms(rows: pd.DataFrame) -> pd.Series:
    return pd.Series(floats(rows.norm) / np.sqrt(np.maximum(floats(rows.numel), 1)), rows.index)


def update_ratios(recording: Reader, filters: Filters = None) -> pd.DataFrame:
    """Each parameter's update relative to its weights, at each step. It needs the `updates` channel."""
    rows = recording.pinned().table("update_stats", [*_PARAMETER_STEP, "weight_norm", "update_norm"], filters)
    return rows.assign(ratio=update_ratio(rows))


def update_ratio(rows: pd.DataFrame) -> pd.Series:
    return rows.update_norm / rows.weight_norm.where(rows.weight_norm > 0)


def layers(recording: Reader, engine: str | None = None, iteration: int | None = None) -> pd.DataFrame:
    """One row for each call of a module in an inspected step: of all engines, or of the one named.

    It has the columns of the `layers` table, with `name` (`model.layer`) and `is_leaf` (it called no other module).
    `iteration` counts as each engine does.
    """
    reader = recording.pinned()
    _require_engine(each_process(reader), engine)
    chosen = [
        (name, "==", value) for name, value in (("engine", engine), ("iteration", iteration)) if value is not None
    ]
    table = TABLES["layers"]
    rows = reader.table("layers", [*_PLACE, *(column.name for column in (*table.own, *table.measured))], chosen)
    names = [".".join(filter(None, pair)) for pair in zip(rows.model.fillna(""), rows.layer.fillna(""), strict=True)]
    rows.insert(len(_PLACE), "name", pd.Series(names, rows.index, rows.layer.dtype))
    next_depth = rows.groupby(ITERATION_KEY, dropna=False).depth.shift(-1).fillna(0)
    return rows.assign(is_leaf=(next_depth <= rows.depth).astype(bool))
