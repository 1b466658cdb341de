"""The trace of a recording, from the renderer that also prints it live."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby
from operator import itemgetter

from event_recorder.errors import SettingError
from event_recorder.schema import BUILTIN_EVENTS, TABLES, Row
from event_recorder.selection import Handlers, Ranges
from event_recorder.storage.reader import Reader
from event_recorder.text import nearest
from event_recorder.trace import Renderer
from event_recorder.trace.context import CONTEXT_TABLES
from event_recorder.trace.lines import TRACED
from event_recorder.trace.wording import handler_name
from event_recorder.views.runs import engine_names
from event_recorder.views.tables import RUN, Tables, each_process

_UNUSED = ("process", "attempt", "timestamp", "global_rank", "local_rank")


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
    recording: Reader, *, fold: bool = True, only: Handlers | None = None, most_steps: int | None = None
) -> Iterator[str]:
    """Lines as they are ready, so that the beginning of a long run costs no more than that of a short one."""
    processes = recording.each_process()
    if only is not None:
        _require_known(recording, only)
    for reader in processes:
        if len(processes) > 1:
            yield f"== rank {reader.manifests[0].global_rank}, process {reader.manifests[0].process}"
        lines: list[str] = []
        inspected = reader.manifests[0].settings.get("inspect") or None
        incidents = {tuple(row.values()) for row in reader.arrow("incidents", [*RUN, "iteration"]).to_pylist()}
        renderer = Renderer(
            lines.append, fold=fold, only=only, inspected=inspected and Ranges.parse(inspected), incidents=incidents
        )
        calls = heapq.merge(*(_calls(reader, table, only) for table in TRACED), key=lambda call: call[1][0]["seq"])
        steps = 0
        for table, rows in calls:
            steps += table == "steps"
            if most_steps is not None and steps > most_steps:
                break
            renderer.feed(table, rows)
            yield from lines
            lines.clear()
        renderer.flush()
        yield from lines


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


def _calls(reader: Reader, table: str, only: Handlers | None) -> Iterator[tuple[str, list[Row]]]:
    """The rows that were written together, in order."""
    for _, rows in groupby(_rows(reader, table, only), itemgetter("call_seq" if TABLES[table].grouped else "seq")):
        yield table, list(rows)


def _rows(reader: Reader, table: str, only: Handlers | None) -> Iterator[Row]:
    ranges = [pattern.iterations for pattern in only.patterns] if only and table not in CONTEXT_TABLES else [None]
    filters = None
    if None not in ranges:
        first, last = min(each.first for each in ranges if each), max(each.last for each in ranges if each)
        filters = [("root_iteration", ">=", first), ("root_iteration", "<=", last)]
    columns = [column.name for column in TABLES[table].columns if column.name not in _UNUSED]
    for part in reader.in_order(table, columns, filters):
        for batch in part.to_batches(1024):
            yield from batch.to_pylist()
