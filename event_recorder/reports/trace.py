"""The trace of a recording, from the renderer that also prints it live."""

import heapq
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import reduce
from itertools import groupby
from operator import itemgetter, or_

import pyarrow.compute as pc

from event_recorder.errors import SettingError
from event_recorder.schema import BUILTIN_EVENTS, TABLES, Row
from event_recorder.selection import Handlers, Ranges
from event_recorder.storage.read.tail import drafts, open_journal, rows_in, since
from event_recorder.storage.reader import Reader
from event_recorder.text import nearest
from event_recorder.trace import Renderer
from event_recorder.trace.context import CONTEXT_TABLES, Step
from event_recorder.trace.lines import TRACED
from event_recorder.trace.wording import handler_name
from event_recorder.views.outcome import errors
from event_recorder.views.runs import engine_names
from event_recorder.views.tables import OUTERMOST, RUN, Tables, each_process, main_process, within
from event_recorder.views.where import where

_UNUSED = ("process", "attempt", "timestamp", "global_rank", "local_rank")
_ITERATIONS_AT_END = 2
_POLL_S = 0.5
#: A follower waits this long for the numbers of a row, which come late from a device.
_DRAFT_PATIENCE_S = 30


def chosen_handlers(
    engine: str | None = None, event: str | None = None, handler: str | None = None, iterations: str | int | None = None
) -> Handlers | None:
    """The options of `event-recorder trace` as one selection; None if none is given."""
    if not (engine or event or handler) and iterations in (None, ""):
        return None
    given = Handlers.parse(f"{engine or '*'}:*" + (f"@{event}" if event else "")).patterns[0]
    ranges = None if iterations in (None, "") else Ranges.parse(str(iterations))
    patterns = [
        replace(
            pattern,
            engine=given.engine if engine else pattern.engine,
            event=given.event or pattern.event,
            iterations=ranges or pattern.iterations,
        )
        for pattern in Handlers.parse(handler or "ALL").patterns
    ]
    return Handlers(tuple(patterns))


def trace(
    recording: Reader, *, fold: bool = True, only: Handlers | None = None, last: int | None = None, follow: bool = False
) -> Iterator[str]:
    """Lines as they are ready, so that the beginning of a long run costs no more than that of a short one."""
    if last is not None and last < 1:
        raise SettingError(f"the number of last iterations must be 1 or more, not {last}")
    if only is not None:
        _require_known(recording, only)
    traces: dict[str, ProcessTrace] = {}
    speaker = None
    while True:
        readers = recording.each_process()
        for reader in readers:
            (manifest,) = reader.manifests
            if manifest.process not in traces:
                traces[manifest.process] = ProcessTrace(reader, fold=fold, only=only, last=last)
            for line in traces[manifest.process].new_lines(reader, follow=follow):
                if len(readers) > 1 and speaker != manifest.process:
                    speaker = manifest.process
                    yield f"== rank {manifest.global_rank}, process {manifest.process}"
                yield line
        if not follow or all(reader.processes()[0].state != "alive" for reader in readers):
            return
        time.sleep(_POLL_S)


class ProcessTrace:
    """The trace of one process. Each look at it reads and gives only what is new."""

    def __init__(
        self, reader: Reader, *, fold: bool = True, only: Handlers | None = None, last: int | None = None, seq: int = 0
    ) -> None:
        """It begins with the `last` iterations, or else at the row `seq`."""
        self._only = only
        self._lines: list[str] = []
        self._incidents: set[Step] = set()
        inspected = reader.manifests[0].settings.get("inspect") or None
        self._renderer = Renderer(
            self._lines.append,
            fold=fold,
            fold_outermost=last is None,
            only=only,
            inspected=inspected and Ranges.parse(inspected),
            incidents=self._incidents,
        )
        #: The first row that has not been shown, and the first journal that can hold it.
        self._seq, self._journal = _beginning_of_last(reader, last) if last else (seq, 0.0)
        for table in CONTEXT_TABLES:
            for _, rows in _calls(reader, table, pc.field("seq") < self._seq):
                self._renderer.feed(table, rows)

    def new_lines(self, reader: Reader, *, follow: bool = False, most_steps: float = math.inf) -> Iterator[str]:
        goes_on = follow and reader.processes()[0].state == "alive"
        new = since(reader, self._journal)
        self._incidents.update(tuple(row.values()) for row in new.arrow("incidents", [*RUN, "iteration"]).to_pylist())
        chosen = pc.field("seq") >= self._seq
        awaited = [seq for seq, written in drafts(reader).items() if time.time() - written / 1e9 < _DRAFT_PATIENCE_S]
        if goes_on and awaited:
            chosen &= pc.field("seq") < min(awaited)
        calls = (_calls(new, table, chosen & _in_ranges(table, self._only)) for table in TRACED)
        steps = 0
        for table, rows in heapq.merge(*calls, key=lambda call: call[1][0]["seq"]):
            steps += table == "steps"
            if steps > most_steps:
                break
            if goes_on and rows[0].get("status") == "unfinished":
                rows[0]["status"] = None  # it is merely under way
            self._renderer.feed(table, rows)
            self._seq = rows[-1]["seq"] + 1
            yield from self._lines
            self._lines.clear()
        if steps or not awaited:
            # The rows after a draft may lie in the journal from which it was carried over.
            self._journal = open_journal(reader) - bool(awaited)
        if goes_on:
            self._renderer.catch_up()
        else:
            self._renderer.flush()
        yield from self._lines
        self._lines.clear()


def trace_end(recording: Reader) -> list[str]:
    """The last iterations of the process that failed first, else of a rank that is not where the others are."""
    processes = {tables.manifest.process: tables for tables in each_process(recording)}
    failures = [error for tables in processes.values() for error in errors(tables, "failure")]
    suspects = [error.process for error in sorted(failures, key=lambda error: error.timestamp)]
    suspects += [rank.process for rank in where(recording) if rank.odd]
    tables = processes[suspects[0]] if suspects else main_process(list(processes.values()))
    lines = list(ProcessTrace(tables.reader, last=_ITERATIONS_AT_END).new_lines(tables.reader))
    return [f"== rank {tables.manifest.global_rank}", *lines] if len(processes) > 1 else lines


def _beginning_of_last(reader: Reader, iterations: int) -> tuple[int, float]:
    """The `seq` and the journal at which the last iterations of the outermost engines begin."""
    begins = OUTERMOST & (pc.field("event") == "ITERATION_STARTED")
    found: list[int] = []
    for piece in reader.newest_first("events"):
        found += rows_in(reader, [piece], "events", begins)["seq"].to_pylist()[::-1]
        if len(found) >= iterations:
            return found[iterations - 1], piece.journal
    return 0, 0


def _require_known(recording: Reader, only: Handlers) -> None:
    """A mistyped name would give an empty trace, which looks like an answer."""
    engines = {name for tables in each_process(recording, keeps=False) for name in engine_names(tables).values()}
    handlers = set(recording.table("registrations", ["handler"]).handler)
    handlers |= {handler_name(stored) for stored in handlers}
    for pattern in only.patterns:
        for kind, glob, known in (("engine", pattern.engine, engines), ("handler", pattern.name, handlers)):
            if glob != "*" and glob not in known and not any(fnmatchcase(name, glob) for name in known):
                raise SettingError(f"no {kind} is called {glob!r}. {nearest(glob, known)}")
        if pattern.event is not None and pattern.event not in BUILTIN_EVENTS:
            events = {row.event for row in Tables(recording, keeps=False).totals("events", ["event"])}
            if pattern.event not in map(str.upper, events):
                raise SettingError(f"no event is called {pattern.event!r}. {nearest(pattern.event, events)}")


def _in_ranges(table: str, only: Handlers | None) -> pc.Expression:
    """A filter that spares reading the iterations which the renderer would leave out."""
    if only is None or table in CONTEXT_TABLES:
        return within(None)
    return reduce(or_, (within(pattern.iterations) for pattern in only.patterns))


def _calls(reader: Reader, table: str, chosen: pc.Expression) -> Iterator[tuple[str, list[Row]]]:
    """The rows that were written together, in order."""
    columns = [column.name for column in TABLES[table].columns if column.name not in _UNUSED]
    batches = (batch for part in reader.in_order(table, columns, chosen) for batch in part.to_batches(1024))
    rows = (row for batch in batches for row in batch.to_pylist())
    for _, together in groupby(rows, itemgetter("call_seq" if TABLES[table].grouped else "seq")):
        yield table, list(together)
