"""The parts of a failure's text: the rows around a place, and where handlers were attached."""

from bisect import bisect_right
from collections.abc import Collection
from typing import Any

import pyarrow.compute as pc

from event_recorder.storage.reader import Reader
from event_recorder.text import printable

_ROWS_EACH_SIDE = 4
#: In `seq`. It is generous, since gradient rows lie between the ones that are shown.
_REACH = 5000
_MOST_ATTACHMENTS = 10
_ALWAYS_SHOWN = ("events", "handlers", "steps")
_LABELS = {
    "events": "event {event}",
    "handlers": "  handler {handler} ({status})",
    "steps": "  step",
    "dataloader_calls": "  dataloader {call}",
    "backward_calls": "  backward",
    "optimizer_steps": "  optimizer_step {optimizer}",
    "scheduler_steps": "  scheduler_step {scheduler}",
    "state_changes": "    {key} = {after_text}",
}


def place(row: Any) -> str:
    if not isinstance(row.engine, str):
        return "no engine"
    return f"epoch {row.epoch}, iteration {row.iteration} of {row.engine}"


def rows_around(reader: Reader, seq: int, tables: Collection[str] = ()) -> list[str]:
    window = [("seq", ">=", seq - _REACH), ("seq", "<=", seq + _REACH)]
    lines = {}
    for table in {*_ALWAYS_SHOWN, *tables}:
        rows = reader.table(table, None, window)
        if "call_seq" in rows:
            rows = rows.drop_duplicates("call_seq")
        for row in rows.itertuples():
            lines[row.seq] = f"{_LABELS[table].format(**row._asdict()):<44} {place(row)}"
    order = sorted(lines)
    marked = max(0, bisect_right(order, seq) - 1)
    shown = order[max(0, marked - _ROWS_EACH_SIDE) : marked + _ROWS_EACH_SIDE + 1]
    return ["Around it:", *(f"  {'>' if other == order[marked] else ' '} {lines[other]}" for other in shown)]


def attachments(reader: Reader, handlers: pc.Expression) -> list[str]:
    lines = []
    for row in reader.table("registrations", None, handlers).itertuples():
        event = f"{row.event}({row.filter})" if isinstance(row.filter, str) else row.event
        lines.append(f"  {row.handler}: {row.action} at {row.location}, on {row.target_engine} {event}")
    return ["Handlers:", *list(dict.fromkeys(lines))[:_MOST_ATTACHMENTS]] if lines else []


def first_few(lines: list[str], most: int = 12) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"  and {len(lines) - most} more"]


def failure(*lines: str) -> AssertionError:
    return AssertionError("\n".join(map(printable, lines)))
