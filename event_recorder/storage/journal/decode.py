"""Work out the rows of a journal, with array operations only: this is paid for inside training."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from event_recorder.schema import STORED
from event_recorder.storage.journal import records
from event_recorder.storage.journal.records import CLOSE, CONTEXT, COUNTERS, FILL, OPEN, PENDING, POINT, ROW, ROWS, TICK
from event_recorder.storage.journal.scan import DamagedJournal, Ints, Scan

NONE = -1
_TABLE_NUMBERS = {name: number for number, name in enumerate(STORED)}
_ITERATION, _ROOT_ITERATION = COUNTERS.index("iteration"), COUNTERS.index("root_iteration")


@dataclass(frozen=True)
class Carry:
    """What the next journal must begin with: the calls in flight, and each lane's context."""

    first_seq: int = 0
    #: `seq` and `parent_seq` of the rows in `records`, which keep those that they were given.
    identities: tuple[tuple[int, int], ...] = ()
    records: bytes = b""


class Journal:
    """A decoded journal. Its arrays have an entry for each record that begins rows or ends a call.

    Positions in other arrays are `NONE` where there is none, and those arrays end in an entry that stands for it.
    """

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.header = scan.object(0)
        if self.header["layout"] != records.LAYOUT:
            raise DamagedJournal("its layout is not one that this release knows")
        self.constants = scan.objects(self._where(records.CONSTANTS)[-1:])[0]
        self._index = np.flatnonzero((scan.op <= PENDING) & (scan.op != TICK))
        self._op, self._word = scan.op.take(self._index), scan.word.take(self._index)
        self.clock = (scan.clock.take(self._index).view(np.float64) * 1e9).astype(np.int64)
        self._read_sites()
        self._read_contexts()
        self._nest()
        self._number()
        self._match_fills()

    def _where(self, op: int) -> Ints:
        return np.flatnonzero(self.scan.op == op)

    def _read_sites(self) -> None:
        """Find each record's `table`, its `count` of rows, and the first of them in `labels`."""
        scan = self.scan
        declarations = self._where(records.DECLARE)[::-1]  # a later declaration of a site corrects an earlier one
        ids, first = np.unique(scan.site[declarations], return_index=True)
        self._declaration = dict(zip(ids.tolist(), declarations[first].tolist(), strict=True))
        sites: list[Any] = [*scan.objects(declarations[first]), {"table": None, "rows": []}]
        self.labels: list[dict[str, Any]] = [row for site in sites for row in site["rows"]]
        counts = np.array([len(site["rows"]) for site in sites])
        starts = np.cumsum(counts) - counts
        self._first_rows = {
            number: site["rows"][0] for number, site in zip(ids.tolist(), sites, strict=False) if site["rows"]
        }

        position = _positions_in(ids, scan.site.take(self._index), largest_table=len(scan.body))
        self.table = np.array([_TABLE_NUMBERS.get(site["table"], NONE) for site in sites], np.int8).take(position)
        self.count, self.label = counts.take(position), starts.take(position)
        inline = np.flatnonzero(self._op == ROW)
        self.label[inline], self.count[inline] = len(self.labels) + np.arange(len(inline)), 1
        self.labels += scan.objects(self._index[inline])

    def _read_contexts(self) -> None:
        """Find each record's `context`: its position in `counters` and `engine`."""
        scan = self.scan
        changes = np.flatnonzero((scan.op == CONTEXT) | (scan.op == TICK))
        is_full = scan.op[changes] == CONTEXT
        self._full = changes[is_full]
        stated = np.vstack([scan.numbers(self._full).reshape(-1, len(COUNTERS)), np.full(len(COUNTERS), records.NULL)])
        self.engines: list[Any] = [*(self._first_rows.get(site, {}) for site in scan.site[self._full].tolist()), {}]
        self.engine = np.append(np.where(is_full, np.cumsum(is_full) - 1, NONE), NONE)
        self.counters = np.full((len(changes) + 1, len(COUNTERS)), records.NULL)
        self.context = np.full(len(self._index), NONE)
        self._last_contexts: list[int] = []
        lanes, change_lanes = self._word >> records.LANE_SHIFT, scan.word[changes] >> records.LANE_SHIFT
        #: The records of each lane.
        self._lanes = {lane: np.flatnonzero(lanes == lane) for lane in _distinct(lanes)}

        for lane in _distinct(change_lanes):
            own = np.flatnonzero(change_lanes == lane)
            # For each change, the last one that stated the counters in full. Ticks count on from there.
            since = np.maximum.accumulate(np.where(is_full[own], np.arange(len(own)), 0))
            root_steps = np.cumsum(np.where(is_full[own], 0, scan.site[changes[own]]))
            self.engine[own] = self.engine[own[since]]
            counters = stated[self.engine[own]]
            counters[:, _ITERATION] += np.arange(len(own)) - since
            counters[:, _ROOT_ITERATION] += root_steps - root_steps[since]
            self.counters[own] = counters
            self._last_contexts.append(own[-1])

            # Each change holds for the lane's records up to the next.
            members = self._lanes.get(lane, np.zeros(0, np.int64))
            before = np.searchsorted(self._index.take(members), changes[own])
            self.context[members] = np.repeat(np.append(NONE, own), np.diff(before, prepend=0, append=len(members)))

    def _nest(self) -> None:
        """Find each record's parent and end within its own lane, and from the end its `status` and `duration`."""
        op = self._op
        depths = (self._word >> records.DEPTH_SHIFT & records.DEPTH_MASK).astype(np.int16)
        self._parent, end = np.full((2, len(op)), NONE)
        for members in self._lanes.values():
            # Peel off the deepest level: its neighbours in what remains are its ends and its parents.
            while len(members):
                levels = depths.take(members)
                deepest = levels == levels.max()
                at = np.flatnonzero(deepest)
                level, outer = members.take(at), members.compress(~deepest)
                end[level] = np.append(members, NONE).take(at + 1)
                if len(outer):
                    self._parent[level] = np.append(NONE, outer).take(at - np.arange(len(at)))
                members = outer

        is_call = op == OPEN
        self._parent = np.where(is_call.take(self._parent), self._parent, NONE)
        self.unfinished = is_call & (end == NONE)
        end_op = op.take(end)
        closed = is_call & (end_op & 0xF0 == CLOSE) & (depths.take(end) == depths)
        is_point = op & 0xF0 == POINT
        # A status is the low half of an operation. A call without a record that closes it has `RAN`, which is 0.
        self.status = (end_op & 0x0F) * closed + (op & 0x0F) * is_point
        self.status[self.unfinished] = records.UNFINISHED
        self.duration = (self.clock.take(end) - self.clock) * is_call

    def _number(self) -> None:
        """Find each record's `seq` and `parent_seq`. Those carried over from the journal before keep theirs."""
        carried = np.array(self.header["identities"], np.int64).reshape(-1, 2)
        old = np.flatnonzero(self.count[: len(carried)])  # they come first
        fresh = self.count.copy()
        fresh[old] = 0
        ends = np.cumsum(fresh) + self.header["first_seq"]
        self._next_seq = int(ends[-1]) if len(ends) else self.header["first_seq"]
        self.seq = ends - fresh
        self.seq[old] = carried[old, 0]
        self.parent_seq = np.append(self.seq, NONE).take(self._parent)
        self.parent_seq[old] = carried[old, 1]

    def _match_fills(self) -> None:
        """Find the record that holds each one's `matrix`."""
        scan = self.scan
        self.matrix = np.where(self._op == ROWS, self._index, NONE)
        fills = {(scan.clock[i], scan.site[i]): i for i in self._where(FILL)}
        for at in np.flatnonzero(self._op == PENDING):
            self.matrix[at] = fills.get((scan.clock[self._index[at]], scan.site[self._index[at]]), NONE)
            self.unfinished[at] = self.matrix[at] == NONE

    def carry(self) -> Carry:
        unfinished = [at for at in np.flatnonzero(self.unfinished) if self.count[at]]
        replay = []
        for at in unfinished:
            replay += [self._restate(self.context[at]), self.scan.raw(self._index[at])]
        replay += map(self._restate, self._last_contexts)
        sites = {records.HEAD.unpack_from(record)[1] for record in replay if record} & self._declaration.keys()
        declarations = [self.scan.raw(self._declaration[site]) for site in sites]
        identities = tuple((int(self.seq[at]), int(self.parent_seq[at])) for at in unfinished)
        return Carry(self._next_seq, identities, b"".join(declarations + replay))

    def _restate(self, context: int) -> bytes:
        """A record that states this context in full."""
        if self.engine[context] == NONE:
            return b""
        stated = self._full[self.engine[context]]
        payload = struct.pack(f"<{len(COUNTERS)}d", *self.counters[context])
        return records.with_payload(0, int(self.scan.site[stated]), int(self.scan.word[stated]), payload)

    def iterations(self) -> tuple[int, int] | None:
        """The outermost engine's iteration at the journal's beginning and at its end."""
        values = self.counters[len(self.header["identities"]) :, _ROOT_ITERATION]
        values = values[~np.isnan(values)]
        return (int(values[0]), int(values[-1])) if len(values) else None


def _positions_in(ids: NDArray[np.uint32], wanted: NDArray[np.uint32], largest_table: int) -> Ints:
    """Where each wanted id is among the sorted `ids`, or `len(ids)` if it is not."""
    if len(ids) and ids[-1] < largest_table:  # a table is far faster than a search
        lookup = np.full(ids[-1] + 2, len(ids))
        lookup[ids] = np.arange(len(ids))
        return lookup.take(wanted, mode="clip")
    positions = np.searchsorted(ids, wanted)
    positions[np.append(ids, 0)[positions] != wanted] = len(ids)
    return positions


def _distinct(lanes: NDArray[np.integer[Any]]) -> list[int]:
    """Lanes come in long runs, so only the first of each run is looked at."""
    return sorted(set(lanes[np.diff(lanes, prepend=-1) != 0].tolist()))
