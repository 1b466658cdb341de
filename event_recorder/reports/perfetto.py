"""A recording in the Chrome trace format, which Perfetto opens."""

import json
import math
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow.compute as pc

from event_recorder.analysis.curves import SCALAR_OUTPUT, loss_path
from event_recorder.analysis.reduce import ends, nanoseconds, totals
from event_recorder.analysis.timing import engine_names
from event_recorder.selection import Ranges
from event_recorder.storage.reader import Reader
from event_recorder.trace.wording import handler_label
from event_recorder.views.tables import within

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
    processes = recording.each_process()
    origin = min(reader.manifests[0].started_ns for reader in processes)
    count = 0
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for number, reader in enumerate(processes):
        for entry in _Timeline(reader, within(iterations), origin).entries():
            file.write(",\n" if count else "\n")
            file.write(json.dumps({"pid": number, "tid": 0, **entry}))
            count += 1
    file.write("\n]}\n")
    return count


class _Timeline:
    def __init__(self, reader: Reader, chosen: pc.Expression, origin: int) -> None:
        self._reader, self._chosen, self._origin = reader, chosen, origin

    def entries(self) -> Iterator[TraceEvent]:
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {self._reader.manifests[0].global_rank}"}}
        yield from self._slices()
        yield from self._losses()
        for row in self._rows("optimizer_steps", ["optimizer", "optimizer_id", "group", "lr"]):
            yield from self._counter(f"lr ({row['optimizer']} {row['optimizer_id']}, group {row['group']})", row, "lr")

    def _microseconds(self, ns: int) -> int:
        """Perfetto truncates a slice's start and its duration separately, and drops slices that then overlap.

        Whole numbers survive that, and rounding both ends alike keeps their order.
        """
        return (ns - self._origin) // 1000

    def _rows(self, table: str, columns: list[str], filters: pc.Expression | None = None) -> Iterator[TraceEvent]:
        chosen = self._chosen if filters is None else self._chosen & filters
        for part in self._reader.chunks(table, [*columns, "timestamp"], chosen):
            yield from part.drop_columns("timestamp").append_column("ns", nanoseconds(part)).to_pylist()

    def _slices(self) -> Iterator[TraceEvent]:
        tracks, last_moment = _tracks(self._reader), self._last_moment()
        for table, columns in _SLICES.items():
            for row in self._rows(table, ["engine", "engine_id", "epoch", "iteration", "duration_ns", *columns]):
                began, took = row.pop("ns"), row.pop("duration_ns")
                start = self._microseconds(began)
                end = self._microseconds(last_moment if took is None else began + took)
                timing = {"ph": "i"} if took == 0 else {"ph": "X", "dur": end - start}
                track = tracks.get(row.pop("engine_id"), 0)
                yield {"name": _name(table, row), "cat": table, "ts": start, "tid": track, **timing, "args": row}

    def _last_moment(self) -> int:
        """Where the slices of unfinished calls end."""
        moments = [self._origin]
        for table in _SLICES:
            latest = totals(self._reader, table, [], {"end": (ends, "max")}, self._chosen, ["timestamp", "duration_ns"])
            moments += latest.end.dropna().tolist()
        return max(moments)

    def _losses(self) -> Iterator[TraceEvent]:
        for engine_id, engine in engine_names(self._reader).items():
            is_loss = pc.field("path") == (loss_path(self._reader, engine_id) or "")
            for row in self._rows("tensors", ["mean"], SCALAR_OUTPUT & (pc.field("engine_id") == engine_id) & is_loss):
                yield from self._counter(f"loss ({engine})", row, "mean")

    def _counter(self, name: str, row: TraceEvent, column: str) -> Iterator[TraceEvent]:
        if row[column] is not None and math.isfinite(row[column]):  # JSON has no NaN
            yield {"ph": "C", "name": name, "ts": self._microseconds(row["ns"]), "args": {"value": row[column]}}


def _name(table: str, row: TraceEvent) -> str:
    """Takes the name out of the row, whose other columns become the slice's arguments."""
    if table == "handlers":
        return handler_label(row.pop("handler"), row["location"])
    if table in ("events", "dataloader_calls"):
        return str(row.pop(_SLICES[table][0]))
    return "step" if table == "steps" else "backward"


def _tracks(reader: Reader) -> dict[int, int]:
    """A track for each engine that began while another was running, but not inside it: slices must nest."""
    tracks: dict[int, int] = {}
    running: list[int] = []
    for run in reader.arrow("runs", ["engine_id", "parent_seq", "action"]).to_pylist():
        engine = run["engine_id"]
        if run["action"] != "start":
            running = [other for other in running if other != engine]
            continue
        if running:
            tracks[engine] = engine if run["parent_seq"] is None else tracks.get(running[-1], 0)
        running.append(engine)
    return tracks
