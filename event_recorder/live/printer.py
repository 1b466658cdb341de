"""The live trace: a sink that hands records to the trace's renderer as they are written."""

import json
import logging
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from event_recorder.errors import write_line
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.stream import Intervals, Site, stream
from event_recorder.schema import TABLES, Channel, Row, single_channels
from event_recorder.settings import Every
from event_recorder.storage.journal import records
from event_recorder.storage.journal.records import CLOSE, FILL, HEAD, HEAD_AND_SIZE, OPEN, POINT, ROW, ROWS
from event_recorder.trace import Renderer
from event_recorder.trace.lines import TRACED


class Printer:
    is_printer = True
    every = Every()

    def __init__(self, renderer: Renderer, channels: Channel, every: int = 1, engine_id: int | None = None) -> None:
        """With an `engine_id`, it prints that engine alone."""
        self.renderer = renderer
        self._channels = dict.fromkeys(single_channels(channels), every)
        self._engine_id = engine_id
        self._lock = threading.RLock()
        self._seq = 0
        #: The depth and `seq` of the calls in flight, by lane.
        self._open: dict[int, list[tuple[int, int]]] = {}

    def channels_for(self, engine_id: int | None) -> Intervals:
        return self._channels if self._engine_id in (None, engine_id) else {}

    def wants(self, site: Site) -> bool:
        return local.lane.scope.records(site, self)

    @contained
    def append(self, record: bytes) -> None:
        _, site_id, word = HEAD.unpack_from(record)
        op, depth = word & 0xFF, word >> records.DEPTH_SHIFT & records.DEPTH_MASK
        if op >= FILL or op == records.TICK:
            return
        with self._lock:
            calls = self._open.setdefault(word >> records.LANE_SHIFT, [])
            while calls and calls[-1][0] >= depth:
                calls.pop()
            site = stream.sites.get(site_id)
            if op & 0xF0 == CLOSE or site is None or site.table is None or site.table not in TRACED:
                return
            if op == records.PENDING and TABLES[site.table].grouped:  # a draft
                return
            self._seq += 1
            scope = local.lane.scope
            common = {
                "engine": None,
                "engine_id": None,
                "engine_run": None,
                **scope.site.rows[0],
                "epoch": scope.epoch,
                "iteration": scope.iteration,
                "root_iteration": scope.root.iteration,
                "seq": self._seq,
                "parent_seq": calls[-1][1] if calls else None,
                "status": records.STATUSES[op - POINT] if op & 0xF0 == POINT else None,
            }
            if op == OPEN:
                calls.append((depth, self._seq))
            self.renderer.feed(site.table, [common | row for row in _rows(site, op, record)])

    def shortcut(self) -> Callable[[bytes], object] | None:
        return None

    def note_incomplete(self, reason: str) -> None:
        """A trace has nowhere to keep that."""


def _rows(site: Site, op: int, record: bytes) -> Sequence[Row]:
    if op not in (ROW, ROWS):
        return site.rows
    payload = record[HEAD_AND_SIZE.size :][: HEAD_AND_SIZE.unpack_from(record)[3]]
    if op == ROW:
        return [json.loads(payload)]
    names = [column.name for column in TABLES[site.table or ""].measured]
    numbers = [_nullable(number) for (number,) in struct.iter_unpack("<d", payload)]
    return [row | dict(zip(names, numbers[i * len(names) :], strict=False)) for i, row in enumerate(site.rows)]


def _nullable(number: float) -> float | None:
    return None if math.isnan(number) and struct.pack("<d", number) == struct.pack("<d", records.NULL) else number


def log_line(logger: Any, line: str) -> None:
    """Through the logger's handlers whatever its level, which all engines share; to stderr if it has none."""
    if not isinstance(logger, logging.Logger):
        logger.info(line)
        return
    handlers, ancestor = list(logger.handlers), logger
    while ancestor.propagate and ancestor.parent is not None:
        ancestor = ancestor.parent
        handlers += ancestor.handlers
    if any(handler.level <= logging.INFO and type(handler) is not logging.NullHandler for handler in handlers):
        logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, line, (), None))
    else:
        write_line(line)
