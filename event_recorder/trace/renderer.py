"""Indenting, choosing and folding the lines of a trace."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from event_recorder.schema import ENGINE_KEYS, ITERATION_EVENTS
from event_recorder.selection import Handlers
from event_recorder.text import printable
from event_recorder.trace.folding import Folder, Line, Place
from event_recorder.trace.lines import RENDERERS, Row, Rows, position

_CONTAINERS = ("events", "handlers", "steps", "backward_calls", "dataloader_calls")
_MOST_READERS = 4096


@dataclass
class _Node:
    """A row that others may lie inside."""

    table: str
    place: Place
    depth: int
    inner_indent: int
    shown: bool
    #: An event's own line, kept until one of its handlers is chosen.
    waiting: Line | None = None


class Renderer:
    """Takes one process's rows in order of `seq`, those made together in one call, and writes lines."""

    def __init__(
        self, write: Callable[[str], None], *, fold: bool = True, only: Handlers | None = None, events: bool = True
    ) -> None:
        self._write, self._only, self._events = write, only, events
        chosen_by_number = only is not None and all(pattern.iterations for pattern in only.patterns)
        self._folder = Folder(self._print) if fold and not chosen_by_number else None
        self._nodes: dict[int, _Node] = {}
        self._latest: dict[Hashable, int] = {}
        self._reads: dict[int, dict[str, None]] = {}

    def feed(self, table: str, rows: Rows) -> None:
        row = rows[0]
        if table == "accesses":
            for access in rows:
                self._note_read(access)
            return
        parent = self._nodes.get(row["parent_seq"])
        place = self._place(table, row, parent)
        if table == "runs" and self._folder is not None:
            self._folder.end(len(place) - 1, place[-1][0])
        row["under"] = parent and parent.table
        if table == "handlers":
            row["reads"] = self._reads.get(row["handler_id"])
        shown = self._is_chosen(table, row, parent)
        if shown and parent is not None and parent.waiting is not None:
            self._emit(parent.waiting)
            parent.waiting, parent.inner_indent = None, parent.inner_indent + 1

        follows_event = table == "steps" or (table == "dataloader_calls" and row["call"] != "load")
        indent = (parent.inner_indent if parent else 0) + follows_event
        lines = [Line(place, indent, *text) for text in RENDERERS[table](rows)]
        if shown and self._events:
            for line in lines:
                self._emit(line)
        elif shown and table not in ("events", "handlers", "steps", "dataloader_calls", "registrations"):
            for line in lines:
                self._emit(Line(place, 0, line.shape, f"{line.details}  ({position(row)})"))
        if table in _CONTAINERS:
            node = _Node(table, place, parent.depth + 1 if parent else 0, indent + shown, shown)
            node.waiting = lines[0] if table == "events" and not shown else None
            # Only the latest call at each depth of an engine can still get rows inside it.
            self._nodes.pop(self._latest.get((row["engine_id"], node.depth), -1), None)
            self._nodes[row["seq"]], self._latest[row["engine_id"], node.depth] = node, row["seq"]

    def flush(self) -> None:
        if self._folder is not None:
            self._folder.flush()

    def _note_read(self, row: Row) -> None:
        if row["access"] == "read" and row["key"] not in ENGINE_KEYS:
            if len(self._reads) > _MOST_READERS:
                del self._reads[next(iter(self._reads))]
            self._reads.setdefault(row["handler_id"], {})[f"{row['target_engine']}.{row['key']}"] = None

    @staticmethod
    def _place(table: str, row: Row, parent: _Node | None) -> Place:
        run = row["engine_id"], row["engine_run"]
        if parent is not None and parent.place[-1][0] == run:
            return parent.place
        iteration = row["iteration"]
        if table == "events" and row["event"] == "DATALOADER_STOP_ITERATION" and iteration is not None:
            iteration += 1  # it lies inside the fetch for the next one
        in_loop = table == "steps" or row.get("call") in ("next", "iter") or row.get("event") in ITERATION_EVENTS
        return (*(parent.place if parent else ()), (run, iteration if in_loop and table != "registrations" else None))

    def _is_chosen(self, table: str, row: Row, parent: _Node | None) -> bool:
        if self._only is None:
            return True
        if parent is not None and parent.shown:
            same_engine = parent.place[-1][0][0] == row["engine_id"]  # type: ignore[index]
            if same_engine or any(pattern.engine == "*" for pattern in self._only.patterns):
                return True
        name = row["handler"] if table == "handlers" else ""
        event = row["event"] if table in ("events", "handlers") else ""
        return bool(self._only.matching(row["engine"], name, event, row["root_iteration"]))

    def _emit(self, line: Line) -> None:
        if self._folder is None:
            self._print(line)
        else:
            self._folder.feed(line)

    def _print(self, line: Line) -> None:
        self._write("  " * line.indent + printable(line.shape + line.details).rstrip())
