"""Writing rows. One that no recording wants, as its channel is off or its iteration is not sampled, is not written."""

from collections.abc import Hashable
from time import perf_counter
from typing import NamedTuple

from event_recorder.identity import ByIdentity
from event_recorder.runtime.lanes import local
from event_recorder.runtime.stream import Sink, Site, stream
from event_recorder.schema import TABLES, Row
from event_recorder.storage.journal.records import FILL, PENDING, POINT, ROW, ROWS, with_json, with_payload

_TABLE_SITES = {name: Site(name) for name in TABLES}


def write_row(table: str, values: Row) -> None:
    """This suits rare rows. Those of every iteration are cheaper with a `Site` and `write_numbers`."""
    site, lane = _TABLE_SITES[table], local.lane
    if lane.scope.records(site):
        stream.send(with_json(perf_counter(), site.id, lane.place + ROW, values))


def write_site(site: Site) -> None:
    """Write the site's row as it is."""
    if local.lane.scope.records(site):
        stream.mark(site.id, local.lane.place + POINT)


def write_numbers(site: Site, matrix: bytes) -> None:
    """Write the site's rows, with their measured columns as float64."""
    lane = local.lane
    if lane.scope.records(site):
        stream.send(with_payload(perf_counter(), site.id, lane.place + ROWS, matrix))


class Pending(NamedTuple):
    """Rows that have been written, and whose measured columns are yet to come."""

    clock: float
    site: Site
    place: int

    def fill(self, matrix: bytes) -> None:
        stream.send(with_payload(self.clock, self.site.id, self.place + FILL, matrix))


def write_pending(site: Site) -> Pending:
    lane = local.lane
    pending = Pending(perf_counter(), site, lane.place)
    if lane.scope.records(site):
        stream.send(with_payload(pending.clock, site.id, pending.place + PENDING, b""))
    return pending


class Once:
    """Rows that each recording gets once for each `key`, even one that begins later than the others."""

    def __init__(self, table: str) -> None:
        self._site = _TABLE_SITES[table]
        self._written: ByIdentity[set[Hashable]] = ByIdentity()

    def due_to(self, key: Hashable = None) -> list[Sink]:
        return [sink for sink in stream.sinks if sink.wants(self._site) and key not in (self._written.get(sink) or ())]

    def write(self, *rows: Row, key: Hashable = None) -> None:
        for sink in self.due_to(key):
            self._written.setdefault(sink, set).add(key)
            for row in rows:
                sink.append(with_json(perf_counter(), self._site.id, local.lane.place + ROW, row))
