"""The parts of a failure's text: the rows around a place, and where handlers were attached."""

from collections.abc import Collection, Sequence
from typing import Any

from event_recorder.storage.reader import Reader
from event_recorder.testing.selectors import Selector
from event_recorder.text import printable

_AROUND = 4
_REACH = 5000  # in `seq`: gradient rows lie between the ones that are shown
_LABELS = {
    "events": "event {event}",
    "handlers": "  handler {handler} ({status})",
    "steps": "  step",
    "dataloader_calls": "  dataloader {call}",
    "backward_calls": "  backward",
    "optimizer_steps": "  optimizer_step {optimizer}",
    "scheduler_steps": "  scheduler_step {scheduler}",
}


def place(row: Any) -> str:
    return (
        f"epoch {row.epoch}, iteration {row.iteration} of {row.engine}" if isinstance(row.engine, str) else "no engine"
    )


def rows_around(reader: Reader, seq: int, tables: Collection[str] = ()) -> list[str]:
    window = [("seq", ">=", seq - _REACH), ("seq", "<=", seq + _REACH)]
    rows = []
    for table in (table for table in _LABELS if table in ("events", "handlers", "steps", *tables)):
        found = reader.table(table, None, window)
        for row in found.drop_duplicates("timestamp").itertuples() if "group" in found else found.itertuples():
            rows.append((row.seq, _LABELS[table].format(**row._asdict()), row))
    rows.sort(key=lambda each: each[0])
    at = max(0, sum(each[0] <= seq for each in rows) - 1)
    shown = list(enumerate(rows))[max(0, at - _AROUND) : at + _AROUND + 1]
    return ["Around it:", *(f"  {'>' if i == at else ' '} {label:<44} {place(row)}" for i, (_, label, row) in shown)]


def attachments(reader: Reader, selectors: Sequence[Selector]) -> list[str]:
    names = [selector.name for selector in selectors if selector.function == "handler"]
    rows = reader.table("registrations", None, [("handler", "in", names)]) if names else None
    lines = [
        f"  {row.handler}: {row.action} at {row.location}, on {row.target_engine} {row.event}"
        + (f"({row.filter})" if isinstance(row.filter, str) else "")
        for row in ([] if rows is None else rows.itertuples())
    ]
    return ["Handlers:", *list(dict.fromkeys(lines))[:10]] if lines else []


def failure(*lines: str) -> AssertionError:
    return AssertionError("\n".join(map(printable, lines)))
