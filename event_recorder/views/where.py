"""Where each rank is, or was when it died."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from event_recorder.storage.journal.position import CALLS, LANDMARKS, Position
from event_recorder.storage.read.processes import Process
from event_recorder.storage.read.query import in_parallel
from event_recorder.storage.reader import Reader, rank_order, ranks_missing_from
from event_recorder.text import duration, listing, plural
from event_recorder.views.tables import grouped

_COUNTERS = ["engine", "epoch", "iteration", "root_iteration"]
#: With more ranks than this, those that are in one place share a line.
_MOST_LINES = 16
#: The state of a rank that left no recording.
MISSING = "missing"
_MOVING_S = 1.0


@dataclass
class Whereabouts:
    global_rank: int
    process: str
    state: str
    engine: str | None = None
    epoch: int | None = None
    iteration: int | None = None
    root_iteration: int | None = None
    #: The calls in flight, from the outermost in.
    inside: str | None = None
    #: Where the outermost handler among them was attached.
    location: str | None = None
    #: How long a living process has been in the innermost of them.
    seconds: float | None = None
    #: How long ago it last wrote anything.
    idle_s: float | None = None
    odd: bool = False

    def __str__(self) -> str:
        return f"rank {self.global_rank}: {self.description}"

    @property
    def description(self) -> str:
        if self.state == MISSING:
            return "missing; no engine has started there, or it records into another folder"
        place = "outside any engine"
        if self.engine:
            place = f"{self.engine}, epoch {self.epoch}, iteration {self.iteration}"
        if self.inside:
            place += f", inside {self.inside}"
        if self.seconds is not None:
            place += f" for {duration(self.seconds)}"
        return f"{self.state}; {place}"


def where(recording: Reader) -> list[Whereabouts]:
    """Every rank of a whole run, those that left no recording last."""
    processes = sorted(recording.processes(), key=rank_order)
    positions = dict(zip(processes, in_parallel(Process.position, processes), strict=True))
    unplaced = {process.manifest.process for process in processes if positions[process] is None}
    readers = recording.pinned(lambda manifest: manifest.process in unplaced).each_process() if unplaced else []
    slow = {reader.manifests[0].process: _position_from_tables(reader) for reader in readers}
    ranks = [_whereabouts(process, positions[process] or slow.get(process.manifest.process)) for process in processes]
    _mark_odd(ranks)
    missing = ranks_missing_from([process.manifest for process in processes])
    return ranks + [Whereabouts(rank, "", MISSING) for rank in missing]


def describe(ranks: list[Whereabouts]) -> Iterator[str]:
    yield from lines_of(ranks)
    lead = max(rank.root_iteration or 0 for rank in ranks)
    odd = []
    for rank in (rank for rank in ranks if rank.odd):
        behind = lead - (rank.root_iteration or 0)
        odd.append(f"rank {rank.global_rank}" + (f" ({plural(behind, 'iteration')} behind)" if behind else ""))
    if odd:
        yield f"The ranks disagree. Not where the others are: {listing(odd, 8)}."


def lines_of(ranks: list[Whereabouts]) -> Iterator[str]:
    if len(ranks) <= _MOST_LINES:
        yield from map(str, ranks)
        return
    for together in grouped(ranks, "state", "engine", "epoch", "iteration", "inside").values():
        latest = min(together, key=lambda rank: rank.seconds or 0)
        numbers = _ranges([rank.global_rank for rank in together])
        yield f"{'ranks' if len(together) > 1 else 'rank'} {numbers}: {latest.description}"


def _ranges(numbers: list[int]) -> str:
    """As in `0-6, 8`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _mark_odd(ranks: list[Whereabouts]) -> None:
    def place(rank: Whereabouts) -> tuple[object, ...]:
        return rank.state, rank.engine, rank.root_iteration, rank.inside

    counts = Counter(map(place, ranks))
    # Ranks that are all making progress are never caught at quite the same place.
    moving = all(rank.state == "alive" and (rank.idle_s or 0) < _MOVING_S for rank in ranks)
    if len(counts) == 1 or moving:
        return

    def usualness(rank: Whereabouts) -> tuple[int, ...]:
        """On a tie, the others are waiting for the rank that is inside a handler, behind, or short of its step."""
        is_in_step = (rank.inside or "").startswith("step")
        return counts[place(rank)], rank.location is None, rank.root_iteration or 0, is_in_step, rank.global_rank

    usual = max(ranks, key=usualness)
    for rank in ranks:
        rank.odd = place(rank) != place(usual)


def _whereabouts(process: Process, position: Position | None) -> Whereabouts:
    counters: dict[str, Any] = {name: getattr(position, name, None) for name in _COUNTERS}
    found = Whereabouts(process.manifest.global_rank, process.manifest.process, process.state, **counters)
    if position is not None:
        found.inside = " > ".join(map(_name_of, position.calls)) or None
        found.location = next((call["location"] for call in position.calls if call["table"] == "handlers"), None)
        if process.state == "alive":
            found.seconds = max(time.time() - position.timestamp_ns / 1e9, 0)
            found.idle_s = max(time.time() - max(position.timestamp_ns, process.written_ns) / 1e9, 0)
    return found


def _position_from_tables(reader: Reader) -> Position | None:
    """For the first release's recordings, and for a process whose last journal has only just begun."""
    latest = reader.limited_to(lambda table: islice(reader.newest_first(table), 1))
    place = ["seq", "timestamp", *_COUNTERS]
    calls: list[dict[str, Any]] = []
    for table, columns in CALLS.items():
        rows = latest.arrow(table, place + columns, [("status", "==", "unfinished")])
        calls += [{"table": table, **row} for row in rows.to_pylist()]
    calls.sort(key=lambda call: call["seq"])
    landmarks = [row for table in LANDMARKS for row in latest.arrow(table, place)[-1:].to_pylist()]
    last = max(calls or landmarks, key=lambda row: row["seq"], default=None)
    if last is None:
        return None
    return Position(**{name: last[name] for name in _COUNTERS}, timestamp_ns=last["timestamp"].value, calls=calls)


def _name_of(call: dict[str, Any]) -> str:
    if call["table"] == "handlers":
        return f"handler {call['handler']} ({call['location']})"
    if call["table"] == "dataloader_calls":
        return f"fetch ({call['call']})"
    return {"steps": "step", "backward_calls": "backward"}[call["table"]]
