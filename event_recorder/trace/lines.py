"""What the rows of each table look like in a trace."""

import math
import re
import string
from collections.abc import Callable, Iterable, Iterator

from event_recorder.schema import BY_FUNCTION, TABLES, Row
from event_recorder.text import listing, plural, short_location, shorten
from event_recorder.trace.context import CONTEXT_TABLES, Context, Rows
from event_recorder.trace.folding import Text
from event_recorder.trace.layers import layer_lines, loss_lines, origin_lines
from event_recorder.trace.tensors import tensor_lines
from event_recorder.trace.wording import cell, change, handler_name, leap, number

_NUMBER = re.compile(r"-?\d[\d.]*(e[-+]?\d+)?")


def _text(compared: str, details: str = "") -> Text:
    """Iterations that differ only in the details are alike."""
    return Text(compared + details, compared)


def _status(row: Row) -> str:
    return f"  [{row['status']}]" if row.get("status") in ("filtered", "skipped", "unfinished") else ""


def position(row: Row) -> str:
    return f"{row['engine']}, epoch {row['epoch']}, iteration {row['iteration']}" if row.get("engine") else ""


def _events(rows: Rows, _: Context) -> Iterator[Text]:
    for row in rows:
        tracked = [shorten(text, 80) for text in (row.get("value"), row.get("comment")) if text]
        yield _text(row["event"], "  " + "  ".join([position(row), *tracked]).strip())


def _handlers(rows: Rows, context: Context) -> Iterator[Text]:
    for row in rows:
        compared = f"{handler_name(row['handler'])}{_status(row)}  ({short_location(row.get('location') or '?')})"
        reads = [] if row.get("status") == "filtered" else context.reads(row)
        yield _text(compared, f"  reads {listing(reads)}" if reads else "")


def _steps(rows: Rows, context: Context) -> Iterator[Text]:
    for row in rows:
        remark = "  (a plain step, recorded without its details)" if row.get("detailed") is False else ""
        text = _text(f"step {row['function']}{_status(row)}", remark)
        yield text._replace(key=None) if context.is_incident(row) else text


def _incidents(rows: Rows, _: Context) -> Iterator[Text]:
    return (Text(f"!! incident at iteration {row['iteration']}: {leap(row)}", None) for row in rows)


def _backward_calls(rows: Rows, _: Context) -> Iterator[Text]:
    names = {"grad": "autograd.grad", "replay": "CUDA graph replay"}
    return (_text(names.get(row.get("function") or "", "backward") + _status(row)) for row in rows)


def _dataloader_calls(rows: Rows, _: Context) -> Iterator[Text]:
    for row in rows:
        if row["call"] == "load":
            sizes = ", ".join("unsized" if length < 0 else plural(length, "batch") for length in row["lengths"])
            yield _text(f"data for {row['name']}: {sizes}")
        elif row.get("status") == "unfinished":
            yield _text(f"{row['call']} of the data{_status(row)}")


def _for_each_group(texts: Iterable[str]) -> str:
    """Once if all parameter groups agree."""
    each = list(texts)
    if len(set(each)) == 1:
        return each[0]
    return ", ".join(each) if len(each) <= 4 else f"{each[0]}, {each[1]}, ..., {each[-1]} ({len(each)} groups)"


def _optimizer_steps(rows: Rows, context: Context) -> Iterator[Text]:
    first = rows[0]
    details = [f"lr {_for_each_group(number(row['lr']) for row in rows)}"]
    norm, limit = first.get("norm_before_clip"), first.get("max_norm")
    if norm is not None and limit is None:  # an older recording
        details.append(f"norm {number(norm)} before any clipping")
    elif norm is not None and limit is not None and not norm <= limit:
        details.append(f"clipped from {number(norm)}")
    if first.get("scale") is not None:
        details.append(f"scale {number(first['scale'])}")
    skipped = "  [skipped by GradScaler]" if first["skipped"] else ""
    yield _text(f"{context.optimizer(first)} step{skipped}", "  " + "  ".join(details))


def _scheduler_steps(rows: Rows, _: Context) -> Iterator[Text]:
    changes = _for_each_group(f"{number(row['before'])} -> {number(row['after'])}" for row in rows)
    yield _text(f"{rows[0]['scheduler']} step", f"  {rows[0]['setting']} {changes}")


def _norms(rows: Rows, labels: list[str], column: str) -> str:
    known = [(row[column], label) for row, label in zip(rows, labels, strict=True) if row.get(column) is not None]
    if not known:
        return ""
    known.sort(key=lambda pair: -math.inf if math.isnan(pair[0]) else -pair[0])
    has_long_names = any(len(label) > 30 for _, label in known[:3])
    largest = listing((f"{label} {number(norm)}" for norm, label in known), 1 if has_long_names else 3)
    return f"  norm {number(math.hypot(*(norm for norm, _ in known)))}  ({largest})"


def _grad_stats(rows: Rows, context: Context) -> Iterator[Text]:
    trained = [row for row in rows if row["requires_grad"] or row["has_grad"]]
    labels = context.parameters(trained)
    missing = [label for row, label in zip(trained, labels, strict=True) if not row["has_grad"]]
    broken = [label for row, label in zip(trained, labels, strict=True) if row.get("nonfinite")]
    compared = "gradients"
    if frozen := len(rows) - len(trained):
        compared += f"  {frozen:,} frozen"
    if missing:
        compared += f"  none for {listing(missing)}"
    if broken:
        compared += f"  NON-FINITE in {listing(broken)}"
    yield _text(compared, "" if broken else _norms(trained, labels, "norm"))


def _update_stats(rows: Rows, context: Context) -> Iterator[Text]:
    yield _text("updates", _norms(rows, context.parameters(rows), "update_norm"))


def _values_before_and_after(row: Row) -> Iterator[str]:
    before, after = row.get("before_number"), row.get("after_number")
    rounded = (number(before), number(after)) if before is None or after is None else change(before, after)
    for text, value, digits in zip((row["before_text"], row["after_text"]), (before, after), rounded, strict=True):
        if value is None or text in ("True", "False") or text.lstrip("-").isdigit():
            yield text or "(unset)"
        else:
            yield f"tensor({digits})" if text.startswith("tensor(") else digits


def _state_changes(rows: Rows, _: Context) -> Iterator[Text]:
    for row in rows:
        owner = "" if row["target_engine_id"] == row["engine_id"] else f"{row['target_engine']}."
        before, after = _values_before_and_after(row)
        # Of two long values, the beginnings would show little and often the same.
        values = f": {before} -> {after}" if len(before + after) <= 100 else f" to {shorten(after, 100)}"
        yield _text(f"sets {owner}{row['key']}", values)


def _registrations(rows: Rows, _: Context) -> Iterator[Text]:
    for row in rows:
        yield _text(f"{row['action']} {handler_name(row['handler'])} on {row['target_engine']} {row['event']}")


def _metrics(rows: Rows, _: Context) -> Iterator[Text]:
    yield _text("metrics", "  " + listing((f"{row['name']} {number(row['value'])}" for row in rows), 8))


def _errors(rows: Rows, _: Context) -> Iterator[Text]:
    for row in rows:
        if row.get("layer"):
            yield _text(f"raised in layer {row['layer']}, given {row['layer_inputs']}")
        yield _text(f"!! {row['type']}", f": {shorten(row['message'], 200)}")


_FUNCTIONS: dict[str, Callable[[Rows, Context], Iterable[Text]]] = {
    "events": _events,
    "handlers": _handlers,
    "steps": _steps,
    "dataloader_calls": _dataloader_calls,
    "tensors": tensor_lines,
    "optimizer_steps": _optimizer_steps,
    "scheduler_steps": _scheduler_steps,
    "grad_stats": _grad_stats,
    "state_changes": _state_changes,
    "registrations": _registrations,
    "backward_calls": _backward_calls,
    "update_stats": _update_stats,
    "metrics": _metrics,
    "errors": _errors,
    "incidents": _incidents,
    "layers": layer_lines,
    "losses": loss_lines,
    "nonfinite_origins": origin_lines,
    "runs": lambda *_: (),  # they only steer the renderer
    "accesses": lambda *_: (),  # other lines draw on them
}
#: The tables that the trace shows or reads.
TRACED = frozenset([*CONTEXT_TABLES, *(name for name, table in TABLES.items() if table.trace is not None)])


def lines_of(table: str, rows: Rows, context: Context) -> Iterable[Text]:
    template = TABLES[table].trace
    if template == BY_FUNCTION:
        return _FUNCTIONS[table](rows, context)
    return () if template is None else (_from_template(template, row, context) for row in rows)


def _from_template(template: str, row: Row, context: Context) -> Text:
    text = ""
    for literal, column, spec, _ in string.Formatter().parse(template):
        text += literal
        if column is not None:
            value = row.get(column)
            if value is not None and column.endswith("location"):
                value = short_location(value)
            text += format(value, spec) if spec and value is not None else shorten(cell(value), 200)
    compared = _NUMBER.sub("0", text)
    # Most such rows come once, as a warning does, and the next iteration should still be like this one.
    return Text(text, None if context.is_first(row, compared) else compared)
