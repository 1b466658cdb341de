"""Where a process is, from its last journal alone.

Decoding every row would take too long for a job of a thousand ranks, so this looks up only the few that it needs.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from event_recorder.storage.journal import records
from event_recorder.storage.journal.scan import Ints, Scan

#: The calls that say what a process is doing, each with the columns that describe it.
CALLS = {"handlers": ["handler", "location"], "steps": [], "dataloader_calls": ["call"], "backward_calls": []}
#: Outside all those calls, the last row of these tables says where it is.
LANDMARKS = ("events", "runs")


@dataclass
class Position:
    engine: str | None
    epoch: int | None
    iteration: int | None
    root_iteration: int | None
    #: When it got there.
    timestamp_ns: int
    #: The calls in flight from the outermost in, each as its `table` and the columns in `CALLS`.
    calls: list[dict[str, Any]] = field(default_factory=list)


def position_in(scan: Scan) -> Position | None:
    """None if the journal has neither a call in flight nor a landmark."""
    sites = _Sites(scan)
    in_flight = [index for index in _open_calls(scan) if sites.table(index) in CALLS]
    calls = []
    for index in in_flight:
        table, row = sites.table(index), sites.row(index)
        calls.append({"table": table, **{column: row.get(column) for column in CALLS[table]}})

    last = in_flight[-1] if in_flight else _last_landmark(scan, sites)
    if last is None:
        return None
    place = _context_of(scan, sites, last) | {
        name: value for name, value in sites.row(last).items() if value is not None
    }
    clock = float(scan.clock[last].view(np.float64))
    return Position(
        engine=place.get("engine"),
        epoch=place.get("epoch"),
        iteration=place.get("iteration"),
        root_iteration=place.get("root_iteration"),
        timestamp_ns=int(clock * 1e9) + scan.object(0)["clock_offset"],
        calls=calls,
    )


class _Sites:
    """What was declared of a record's site. Only the declarations that are asked for get parsed."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        declarations = np.flatnonzero(scan.op == records.DECLARE)
        self._declared_at = dict(zip(scan.site[declarations].tolist(), declarations.tolist(), strict=True))
        self._parsed: dict[int, dict[str, Any]] = {}

    def _site_of(self, index: int) -> dict[str, Any]:
        site = int(self._scan.site[index])
        if site not in self._parsed:
            self._parsed[site] = self._scan.object(self._declared_at[site]) if site in self._declared_at else {}
        return self._parsed[site]

    def table(self, index: int) -> str:
        return self._site_of(index).get("table") or ""

    def row(self, index: int) -> dict[str, Any]:
        if self._scan.op[index] == records.ROW:
            return self._scan.object(index)
        return next(iter(self._site_of(index).get("rows", ())), {})


def _open_calls(scan: Scan) -> list[int]:
    """A call is in flight if all later rows of its lane lie deeper."""
    is_placed = (scan.op <= records.PENDING) & (scan.op != records.TICK)
    lanes = scan.word >> records.LANE_SHIFT
    found: list[int] = []
    for lane in np.flatnonzero(np.bincount(lanes)) if lanes.any() else [0]:
        backwards = np.flatnonzero(is_placed & (lanes == lane))[::-1]
        depths = scan.word.take(backwards) >> records.DEPTH_SHIFT & records.DEPTH_MASK
        if len(depths):
            depths = depths[: depths.argmin() + 1]
            is_outermost_yet = np.append(True, depths[1:] < np.minimum.accumulate(depths)[:-1])
            found += [
                index
                for index in backwards[np.flatnonzero(is_outermost_yet)].tolist()
                if scan.op[index] == records.OPEN
            ]
    return sorted(found)


def _last_landmark(scan: Scan, sites: _Sites) -> int | None:
    begins_row = (scan.op == records.OPEN) | (scan.op & 0xF0 == records.POINT) | (scan.op == records.ROW)
    return next((int(index) for index in np.flatnonzero(begins_row)[::-1] if sites.table(index) in LANDMARKS), None)


def _context_of(scan: Scan, sites: _Sites, index: int) -> dict[str, Any]:
    """The engine and its counters: those last stated in the record's lane, moved on by the ticks since."""
    lane = scan.word[index] >> records.LANE_SHIFT

    def in_lane(op: int, start: int) -> Ints:
        found: Ints = start + np.flatnonzero(scan.op[start:index] == op)
        return found.compress(scan.word[found] >> records.LANE_SHIFT == lane)

    stated = in_lane(records.CONTEXT, 0)[-1:]
    if not len(stated):
        return {}
    counters = dict(zip(records.COUNTERS, scan.numbers(stated).tolist(), strict=True))
    ticks = in_lane(records.TICK, stated[0])
    counters["iteration"] += len(ticks)
    counters["root_iteration"] += int(scan.site[ticks].sum())
    return {name: int(value) for name, value in counters.items() if math.isfinite(value)} | sites.row(stated[0])
