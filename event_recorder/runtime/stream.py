"""The stream of records that probes write and recordings receive. This is the hot path.

Probes say only what begins and ends, on which thread and how deeply nested. Sequence numbers, parents and durations
follow from that order, and are worked out in bulk when a journal is decoded.
"""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Protocol

from event_recorder.identity import WeakValues
from event_recorder.interrupts import raise_if_interruption
from event_recorder.schema import TABLES, Channel, Row
from event_recorder.settings import Every
from event_recorder.storage.journal import records
from event_recorder.storage.journal.records import DECLARE, FILL, TICK, with_json

_pack_head = records.HEAD.pack
#: Channels, each with the interval in iterations at which its sampled tables are due.
Intervals = Mapping[Channel, int]


class Site:
    """The columns that some rows share, written once to each journal and referred to by number."""

    __slots__ = ("__weakref__", "channel", "declaration", "id", "rows", "sampled", "table")
    _ids = itertools.count()

    def __init__(self, table: str | None, *rows: Row, channel: Channel | None = None, always: bool = False) -> None:
        """`always` keeps the rows of a sampled table in iterations that are not sampled."""
        self.id = next(self._ids) % 0xFFFFFFFF + 1
        self.table, self.rows = table, rows
        self.channel = channel or (TABLES[table].channel if table else Channel.EVENTS)
        self.sampled = table is not None and TABLES[table].sampled and not always
        self._declare()

    def amend(self, **columns: object) -> None:
        """Correct columns that are known only now. It reaches the rows that are not Parquet yet."""
        self.rows = tuple({**row, **columns} for row in self.rows)
        self._declare()

    def withdraw(self) -> None:
        """Take back rows that are still pending."""
        self.rows = ()
        self._declare()

    def _declare(self) -> None:
        self.declaration = with_json(0, self.id, DECLARE, {"table": self.table, "rows": self.rows})
        stream.sites.put(self.id, self)
        stream.send(self.declaration)


class Sink(Protocol):
    """Something that receives records: a recording, or a live trace."""

    #: It prints rows as they come, so it cannot wait for numbers from a device.
    is_printer: bool
    every: Every

    def channels_for(self, engine_id: int | None) -> Intervals:
        """What it wants of this engine."""

    def wants(self, site: Site) -> bool:
        """Whether it wants these rows, here and now."""

    def append(self, record: bytes) -> None: ...

    def shortcut(self) -> Callable[[bytes], object] | None:
        """A faster `append` that may raise `ValueError` instead of making room."""

    def note_incomplete(self, reason: str) -> None: ...


class Stream:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sinks: tuple[Sink, ...] = ()
        self.sites: WeakValues[int, Site] = WeakValues()
        #: Takes a record. Where it raises `ValueError`, the caller turns to `overflow`.
        self.write: Callable[[bytes], object] = self._distribute

    def connect(self, sinks: Sequence[Sink]) -> None:
        self.sinks = tuple(sinks)
        self._choose_write()

    def _choose_write(self) -> None:
        sinks = self.sinks
        shortcut = sinks[0].shortcut() if len(sinks) == 1 else None
        self.write = shortcut or self._distribute
        if sinks is not self.sinks:  # another thread has changed them meanwhile
            self._choose_write()

    def declarations(self) -> bytes:
        return b"".join(site.declaration for site in self.sites.values())

    def _distribute(self, record: bytes) -> None:
        _, site_id, word = records.HEAD.unpack_from(record)
        operation = word & 0xFF
        site = self.sites.get(site_id) if operation < FILL and operation != TICK else None
        for sink in self.sinks:
            if site is None or sink.wants(site):
                sink.append(record)

    def overflow(self, record: bytes, error: ValueError) -> None:
        """Write the slow way, which makes room in a full journal."""
        raise_if_interruption(error)
        self._distribute(record)
        self._choose_write()

    def mark(self, site: int, word: int) -> None:
        """Note that a call begins or ends. `word` is a lane's place plus an operation."""
        record = _pack_head(perf_counter(), site, word)
        try:
            self.write(record)
        except ValueError as error:
            self.overflow(record, error)

    def send(self, record: bytes) -> None:
        try:
            self.write(record)
        except ValueError as error:
            self.overflow(record, error)


stream = Stream()
