"""The inside of a step: a table of what each layer returned, what the losses were given, and where a NaN began."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from event_recorder.schema import Row
from event_recorder.text import aligned, plural, short_location
from event_recorder.trace.context import Context, Rows
from event_recorder.trace.folding import Text
from event_recorder.trace.wording import cell, keep_end, number, qualified

_HEADINGS = ["layer", "type", "output", "mean", "std", "min", "max", "zeros", "saturated", "usual std", "usual max", ""]
#: The columns that hold numbers.
_NUMERIC = tuple(range(3, 11))
_ORIGINS = {
    "operation": "made by {}",
    "earlier": "made at or before {}",
    "constant": "given to {}",
    "parameter": "in a parameter of {}",
}


@dataclass
class _Call:
    """A call of a module, and the calls that it made."""

    row: Row
    inner: list["_Call"] = field(default_factory=list)

    def walk(self) -> Iterator["_Call"]:
        """In the order in which the calls returned."""
        for call in self.inner:
            yield from call.walk()
        yield self

    @property
    def structure(self) -> Hashable:
        return tuple((call.row["model"], call.row["type"], _tensor(call.row)) for call in self.walk())


def layer_lines(rows: Rows, context: Context) -> Iterator[Text]:
    look = tuple((row["model"], row["layer"], row["dtype"], bool(row["nonfinite"])) for row in rows)
    if context.is_news(rows[0], look):
        yield from (Text(line, None) for line in layer_table(rows, whole=not context.abridges))


def loss_lines(rows: Rows, context: Context) -> Iterator[Text]:
    for row in rows:
        if context.is_news(row, (row["function"], row["location"], row["raised"])):
            source = f" from {row['source']}" if row["source"] else ""
            given = f"{_operand(row, 'input')}{source}, targets {_operand(row, 'target')}"
            yield Text(f"{row['function']} of {given}  ({short_location(row['location'] or '?')})", None)


def origin_lines(rows: Rows, context: Context) -> Iterator[Text]:
    for row in rows:
        if context.is_news(row, (row["direction"], row["cause"], _operation(row))):
            yield Text(origin_text(row), None)


def origin_text(row: Row) -> str:
    text = _ORIGINS.get(row["cause"], "in {}").format(_operation(row))
    detail = f": {row['detail']}" if row.get("detail") else ""
    return f"NON-FINITE value {text}, {row['direction']}{detail}  ({short_location(row.get('location') or '?')})"


def _operation(row: Row) -> str:
    layer = qualified(row.get("model"), keep_end(row.get("layer") or ""))
    return " in ".join(filter(None, [row.get("operation"), layer])) or "your code"


def _operand(row: Row, name: str) -> str:
    low, high = row.get(f"{name}_min"), row.get(f"{name}_max")
    return cell(row.get(f"{name}_shape")) + ("" if low is None else f" {number(low)} .. {number(high)}")


def layer_table(rows: Rows, *, whole: bool, usual: Rows = ()) -> list[str]:
    """A line for each call. Unless `whole`, a block like an earlier one is one line, if no NaN first shows in it.

    `usual` holds the rows of an ordinary step, to be shown beside these.
    """
    roots = _tree(rows)
    usual_rows = {_identity(row): row for row in usual}
    first_broken = next((call for root in roots for call in root.walk() if call.row["nonfinite"]), None)
    table: list[list[str]] = []

    def add(calls: list[_Call], parent: Row | None, indent: int) -> None:
        first_with: dict[Hashable, str] = {}
        for call in calls:
            name = _name(call.row, parent)
            like = first_with.get(call.structure)
            first_with.setdefault(call.structure, name)
            holds_first_broken = any(inner is first_broken for inner in call.walk())
            is_closed = like is not None and len(call.inner) > 0 and not whole and not holds_first_broken
            remarks = [f"inside like {like}"] if is_closed else []
            if call.row["nonfinite"]:
                count = f"{plural(int(call.row['nonfinite']), 'value')} NON-FINITE"
                remarks.insert(0, f"{count}, first here" if call is first_broken else count)
            numbers = _output(call.row) + _numbers(usual_rows.get(_identity(call.row), {}), "std", "max")
            table.append(["  " * indent + name, call.row["type"], *numbers, "; ".join(remarks)])
            if not is_closed:
                add(call.inner, call.row, indent + 1)

    add(roots, None, 0)
    headings = [heading if any(line[at] for line in table) else "" for at, heading in enumerate(_HEADINGS)]
    return aligned([headings, *table], right=_NUMERIC)


def _identity(row: Row) -> Hashable:
    return row["model"], row["layer"], row["call"]


def _tree(rows: Rows) -> list[_Call]:
    roots: list[_Call] = []
    running: list[_Call] = []
    for row in rows:
        while running and running[-1].row["depth"] >= row["depth"]:
            running.pop()
        call = _Call(row)
        (running[-1].inner if running else roots).append(call)
        running.append(call)
    return roots


def _name(row: Row, parent: Row | None) -> str:
    """Relative to the layer that called it, where it is part of that one."""
    name = qualified(row["model"], row["layer"] or "")
    if parent is not None:
        name = name.removeprefix(qualified(parent["model"], parent["layer"] or "") + ".")
    return keep_end(name, 40) + (f" (call {row['call']})" if row["call"] > 1 and parent is None else "")


def _tensor(row: Row) -> str:
    return "" if row["shape"] is None else f"{row['dtype']}{cell([int(length) for length in row['shape']])}"


def _output(row: Row) -> list[str]:
    return [_tensor(row), *_numbers(row, "mean", "std", "min", "max"), _share(row["zeros"]), _share(row["saturated"])]


def _numbers(row: Row, *names: str) -> list[str]:
    return ["" if row.get(name) is None else number(row[name], 3) for name in names]


def _share(share: float | None) -> str:
    if not share:
        return ""
    text = f"{share:.0%}"
    if share < 1:
        return {"0%": "<1%", "100%": ">99%"}.get(text, text)
    return text
