"""Numbers, handlers and parameters as people know them. The tables keep the stored names."""

import math
from collections.abc import Sequence

from event_recorder.schema import Row
from event_recorder.text import short_location

#: Ignite's private handlers, by what the user attached.
_PUBLIC_NAMES = {"_OutputHandler": "ProgressBar"}
_LONGEST_NAME = 56


def number(value: float | None, digits: int = 4) -> str:
    """A whole number in full, and any other with a few significant digits."""
    if value is None:
        return "?"
    is_whole = float(value).is_integer() and abs(value) < 1e9
    if is_whole or 10**digits - 1 <= abs(value) < 1e7:
        return str(round(value))
    return f"{value:.{digits}g}"


def cell(value: object) -> str:
    """Any value of a table, or a list of them."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(cell, value))}]"
    return number(value) if value is None or isinstance(value, float) else str(value)


def change(before: float, after: float) -> tuple[str, str]:
    """Both numbers, with enough digits to tell them apart."""
    digits = next((digits for digits in range(4, 18) if number(before, digits) != number(after, digits)), 4)
    return number(before, digits), number(after, digits)


def handler_name(stored: str) -> str:
    return _PUBLIC_NAMES.get(stored, stored)


def is_anonymous(stored: str) -> bool:
    return stored.rpartition(".")[2] in ("<lambda>", "_", "__")


def handler_label(stored: str, location: str | None) -> str:
    """For a view with no room for every handler's location: with it only where the name says nothing."""
    if location and is_anonymous(stored):
        return f"{stored} ({short_location(location)})"
    return handler_name(stored)


def keep_end(name: str, limit: int = _LONGEST_NAME) -> str:
    """A dotted name without its first parts, which all of a model's names share."""
    if len(name) <= limit:
        return name
    end = name[-(limit - 2) :]
    return "..." + (end.partition(".")[2] or end[1:])


def parameter_labels(names: Sequence[tuple[str | None, str]], with_model: bool) -> list[str]:
    """For pairs of a model and a name within it: labels that are short, yet no more alike than the names."""
    distinct = len({name for _, name in names})
    limit = _LONGEST_NAME
    while len({keep_end(name, limit) for _, name in names}) < distinct:
        limit += 8
    return [qualified(model if with_model else None, keep_end(name, limit)) for model, name in names]


def qualified(model: str | None, name: str) -> str:
    """`G.0.weight`."""
    if not model or not name:
        return model or name
    return model + name if name.startswith("...") else f"{model}.{name}"


def leap(row: Row) -> str:
    """What a row of `incidents` says."""
    if row["kind"] == "error":
        return "the step raised"
    if row["kind"] == "spike":
        return f"the {row['quantity']} leapt to {number(row['value'], 3)} from about {number(row['usual'], 3)}"
    value = row["value"]
    return f"the {row['quantity']} turned {'infinite' if math.isinf(value) else 'NaN'}"
