"""Indenting, choosing and folding the lines of a trace."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from event_recorder.schema import ITERATION_EVENTS, TABLES, Row
from event_recorder.selection import Handlers, Ranges
from event_recorder.text import printable
from event_recorder.trace.context import CONTEXT_TABLES, Context, Rows, Step
from event_recorder.trace.folding import Folding, Line, Place, Role
from event_recorder.trace.lines import lines_of, position
from event_recorder.trace.wording import handler_name

#: The tables that show the loop itself, rather than what it computed.
_LOOP = ("events", "handlers", "steps", "dataloader_calls", "registrations")
_QUIET_EVENTS = frozenset({"GET_BATCH_STARTED", "GET_BATCH_COMPLETED"})


@dataclass
class _Call:
    """A row that others may lie inside."""

    table: str
    place: Place
    depth: int
    inner_indent: int
    chosen: bool
    #: An event's own line, kept until one of its handlers is shown.
    waiting: Line | None = None
    #: The rates that schedulers have set inside it.
    scheduled: set[float] = field(default_factory=set)
    is_plain_step: bool = False


class Renderer:
    """Takes one process's rows in order of `seq`, those made together in one call, and writes lines.

    With `fold` it leaves out iterations that show nothing new, and `GET_BATCH` events that have no handlers.
    Without `fold_outermost`, only those of nested engines are left out.
    Without `events` it shows only what was computed, each line with its position.
    The layers of the `inspected` iterations are shown even if they are like earlier ones.
    On a device an incident's row comes late, so a caller that knows the `incidents` gives them beforehand.
    """

    def __init__(
        self,
        write: Callable[[str], None],
        *,
        fold: bool = True,
        fold_outermost: bool = True,
        only: Handlers | None = None,
        events: bool = True,
        inspected: Ranges | None = None,
        incidents: Collection[Step] = (),
    ) -> None:
        self._write = write
        self._only = only
        self._events = events
        patterns = only.patterns if only is not None else ()
        chosen_by_number = bool(patterns) and all(pattern.iterations for pattern in patterns)
        self._folding = None
        if fold and not chosen_by_number:
            self._folding = Folding(self._print, first_level=0 if fold_outermost else 1)
        self._quiet_events = _QUIET_EVENTS - {pattern.event for pattern in patterns} if fold else frozenset()
        self._context = Context(fold=self._folding is not None, inspected=inspected, incidents=incidents)
        self._calls: dict[int, _Call] = {}
        #: The `seq` of the latest call, by engine and depth. Only those can still get rows inside them.
        self._latest: dict[tuple[int | None, int], int] = {}

    def feed(self, table: str, rows: Rows) -> None:
        row = rows[0]
        parent = self._calls.get(row["parent_seq"])
        if table in CONTEXT_TABLES:
            self._context.learn(table, rows)
        if table == "scheduler_steps" and parent is not None:
            parent.scheduled.update(each["after"] for each in rows)
        if not (rows := [each for each in rows if not _is_told_elsewhere(table, each, parent)]):
            return
        # A plain step has some details, which would make it unlike both a detailed step and other plain ones.
        is_stray = parent is not None and parent.is_plain_step and TABLES[table].is_detail
        if is_stray and self._folding is not None and not self._context.is_incident(row):
            return
        place = _place(table, row, parent)
        if table == "runs" and self._folding is not None:
            self._folding.end_run(len(place) - 1, place[-1][0])

        chosen = self._is_chosen(table, row, parent)
        if chosen and parent is not None and parent.waiting is not None:
            self._show("events", row, [parent.waiting])
            parent.waiting = None
            parent.inner_indent += 1
        follows_event = table == "steps" or (table == "dataloader_calls" and row["call"] != "load")
        indent = (parent.inner_indent if parent else 0) + int(follows_event)
        lines = [Line(place, indent, text, _role(table, row)) for text in lines_of(table, rows, self._context)]
        shown = chosen and not (table == "events" and row["event"] in self._quiet_events)
        if shown:
            self._show(table, row, lines)
        if TABLES[table].is_call:
            call = _Call(table, place, parent.depth + 1 if parent else 0, indent + int(shown), chosen)
            call.is_plain_step = _role(table, row) == "plain step"
            call.waiting = lines[0] if table == "events" and not shown else None
            self._calls.pop(self._latest.get((row["engine_id"], call.depth), -1), None)
            self._calls[row["seq"]] = call
            self._latest[row["engine_id"], call.depth] = row["seq"]

    def catch_up(self) -> None:
        """Write the lines that folding holds back, while more rows are to come."""
        if self._folding is not None:
            self._folding.catch_up()

    def flush(self) -> None:
        if self._folding is not None:
            self._folding.flush()

    def _is_chosen(self, table: str, row: Row, parent: _Call | None) -> bool:
        if self._only is None:
            return True
        if parent is not None and parent.chosen:
            (parents_engine, _), _ = parent.place[-1]
            if parents_engine == row["engine_id"] or any(pattern.engine == "*" for pattern in self._only.patterns):
                return True
        names = {row["handler"], handler_name(row["handler"])} if table == "handlers" else {""}
        event = row["event"] if table in ("events", "handlers") else ""
        return any(self._only.matching(row["engine"], name, event, row["root_iteration"]) for name in names)

    def _show(self, table: str, row: Row, lines: list[Line]) -> None:
        if not self._events:
            lines = [] if table in _LOOP else [_with_position(line, row) for line in lines]
        for line in lines:
            if self._folding is None:
                self._print(line)
            else:
                self._folding.feed(line, may_repeat=table == "backward_calls")

    def _print(self, line: Line) -> None:
        self._write("  " * line.indent + printable(line.content.text).rstrip())


def _role(table: str, row: Row) -> Role:
    if table == "steps" and row.get("detailed") is False:
        return "plain step"
    return "detail" if TABLES[table].is_detail else "other"


def _with_position(line: Line, row: Row) -> Line:
    return Line(line.place, 0, line.content._replace(text=f"{line.content.text}  ({position(row)})"))


def _is_told_elsewhere(table: str, row: Row, parent: _Call | None) -> bool:
    if table == "registrations":
        return parent is None  # the handlers that a run begins with show themselves
    if table != "state_changes" or parent is None:
        return False
    if row["key"] == "output":
        return parent.table != "handlers"  # the step's output has lines of its own
    return row["key"].startswith("lr.") and row.get("after_number") in parent.scheduled


def _place(table: str, row: Row, parent: _Call | None) -> Place:
    run = row["engine_id"], row["engine_run"]
    if parent is not None and parent.place[-1][0] == run:
        return parent.place
    iteration = row["iteration"]
    if table == "events" and row["event"] == "DATALOADER_STOP_ITERATION" and iteration is not None:
        iteration += 1  # it lies inside the fetch for the next one
    in_loop = table == "steps" or row.get("call") in ("next", "iter") or row.get("event") in ITERATION_EVENTS
    if not in_loop or table == "registrations":
        iteration = None
    outer = parent.place if parent else ()
    return (*outer, (run, iteration))
