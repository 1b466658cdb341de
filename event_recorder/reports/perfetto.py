"""A recording in the Chrome trace format, which Perfetto opens."""

import json
import math
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow.compute as pc

from event_recorder.selection import Ranges
from event_recorder.storage.reader import Reader
from event_recorder.trace.wording import handler_label
from event_recorder.views.losses import loss
from event_recorder.views.runs import engine_labels, run_calls, runs_by_key
from event_recorder.views.tables import RUN, Tables, as_rows, each_process, within
from event_recorder.views.times import END

TraceEvent = dict[str, Any]

#: The tables whose rows become slices, and the columns that describe one.
_SLICES = {
    "events": ["event"],
    "handlers": ["handler", "location", "status"],
    "steps": ["status"],
    "dataloader_calls": ["call", "status"],
    "backward_calls": ["status"],
}


def write_chrome_trace(recording: Reader, file: TextIO, iterations: Ranges | None = None) -> int:
    """Returns the number of entries written."""
    processes = each_process(recording, keeps=False)
    origin = min(tables.manifest.started_ns for tables in processes)
    count = 0
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for number, tables in enumerate(processes):
        for entry in _Timeline(tables, within(iterations), origin).entries():
            file.write(",\n" if count else "\n")
            file.write(json.dumps({"pid": number, "tid": 0, **entry}))
            count += 1
    file.write("\n]}\n")
    return count


class _Timeline:
    def __init__(self, tables: Tables, chosen: pc.Expression, origin: int) -> None:
        self._tables = tables
        self._chosen = chosen
        self._origin = origin

    def entries(self) -> Iterator[TraceEvent]:
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {self._tables.manifest.global_rank}"}}
        yield from self._slices()
        yield from self._losses()
        for row in self._rows("optimizer_steps", ["optimizer", "optimizer_id", "group", "lr"]):
            name = f"lr ({row['optimizer']} {row['optimizer_id']}, group {row['group']})"
            yield from self._counter(name, row["timestamp"], row["lr"])

    def _microseconds(self, ns: int) -> int:
        """Perfetto truncates a slice's start and its duration separately, and drops slices that then overlap.

        Whole numbers survive that, and rounding both ends alike keeps their order.
        """
        return (ns - self._origin) // 1000

    def _rows(self, table: str, columns: list[str]) -> Iterator[TraceEvent]:
        for part in self._tables.parts(table, [*columns, "timestamp"], self._chosen):
            yield from map(vars, as_rows(part))

    def _slices(self) -> Iterator[TraceEvent]:
        tracks = _tracks(self._tables)
        last_moment = self._last_moment()
        for table, columns in _SLICES.items():
            for row in self._rows(table, ["engine", "engine_id", "epoch", "iteration", "duration_ns", *columns]):
                began = row.pop("timestamp")
                took = row.pop("duration_ns")
                start = self._microseconds(began)
                end = self._microseconds(last_moment if took is None else began + took)
                timing = {"ph": "i"} if took == 0 else {"ph": "X", "dur": end - start}
                track = tracks.get(row.pop("engine_id"), 0)
                yield {"name": _name(table, row), "cat": table, "ts": start, "tid": track, **timing, "args": row}

    def _last_moment(self) -> int:
        """Where the slices of unfinished calls end."""
        moments = [self._origin]
        for table in _SLICES:
            latest = self._tables.totals(table, [], self._chosen, ["timestamp", "duration_ns"], end=(END, "max"))
            moments += [row.end for row in latest if row.end]
        return max(moments)

    def _losses(self) -> Iterator[TraceEvent]:
        for key, steps in self._tables.groups("steps", RUN, ["iteration", "timestamp"], self._chosen).items():
            run = runs_by_key(self._tables)[key]
            name = f"loss ({engine_labels(self._tables)[run.engine_id]})"
            for ns, value in zip(steps.timestamp.tolist(), loss(self._tables, run).at(steps.iteration), strict=True):
                yield from self._counter(name, ns, value)

    def _counter(self, name: str, ns: int, value: float | None) -> Iterator[TraceEvent]:
        if value is not None and math.isfinite(value):  # JSON has no NaN
            yield {"ph": "C", "name": name, "ts": self._microseconds(ns), "args": {"value": value}}


def _name(table: str, row: TraceEvent) -> str:
    """Takes the name out of the row, whose other columns become the slice's arguments."""
    if table == "handlers":
        return handler_label(row.pop("handler"), row["location"])
    if table in ("events", "dataloader_calls"):
        return str(row.pop(_SLICES[table][0]))
    return "step" if table == "steps" else "backward"


def _tracks(tables: Tables) -> dict[int, int]:
    """A track for each engine that began while another was running, but not inside it: slices must nest."""
    tracks: dict[int, int] = {}
    running: list[int] = []
    for run in run_calls(tables):
        engine = run.engine_id
        if run.action != "start":
            running = [other for other in running if other != engine]
            continue
        if running:
            tracks[engine] = engine if run.parent_seq is None else tracks.get(running[-1], 0)
        running.append(engine)
    return tracks
