"""Assertions on counts and gradients."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from event_recorder.analysis.reduce import totals
from event_recorder.storage.reader import Reader, to_pandas
from event_recorder.testing.explain import attachments, failure, place, rows_around
from event_recorder.testing.matching import Matcher, as_selector
from event_recorder.text import listing, nearest, plural

__tracebackhide__ = True


def sequence(recording: Reader, engine: Any) -> list[str]:
    matcher = Matcher(recording)
    names: list[str] = matcher.reader.arrow("events", ["event"], matcher.engine_filter(engine))["event"].to_pylist()
    return names


def count(recording: Reader, value: Any) -> int:
    selector, matcher = as_selector(value), Matcher(recording)
    return len(matcher.rows(matcher.reader, selector, matcher.filter(selector)))


def _process(matcher: Matcher, name: str) -> Reader:
    return matcher.reader.pinned(lambda manifest: manifest.process == name)


def assert_count(recording: Reader, value: Any, expected: int) -> None:
    selector, matcher = as_selector(value), Matcher(recording)
    rows = matcher.rows(matcher.reader, selector, matcher.filter(selector))
    if len(rows) == expected:
        return
    wanted = plural(expected, "time") if expected else "never"
    lines = [f"Expected {selector!r} {wanted}, but found it {plural(len(rows), 'time')}."]
    if len(rows):
        too_many = len(rows) > expected
        row = next(rows.iloc[expected if too_many else -1 :].itertuples())
        by_epoch = rows.groupby(["engine", "epoch"]).size()
        lines += [
            f"By epoch: {listing((f'{n} in epoch {epoch} of {engine}' for (engine, epoch), n in by_epoch.items()), 6)}."
        ] * bool(len(by_epoch))
        lines.append(f"The {'first one too many' if too_many else 'last one'} was at {place(row)}.")
        lines += rows_around(_process(matcher, row.process), row.seq, [selector.table])
    if selector.function == "handler":
        others = matcher.reader.table(
            "handlers", ["status"], [("handler", "==", selector.name), ("status", "!=", "ran")]
        )
        lines += [f"It was {status} {plural(n, 'time')}." for status, n in others.status.value_counts().items()]
    raise failure(*lines, *attachments(matcher.reader, [selector]), *matcher.reader.gaps())


def _gradient_totals(matcher: Matcher, what: str) -> pd.DataFrame:
    matcher.require("grads", what)
    results: Any = {
        "steps": ("seq", "count"),
        "trainable": ("requires_grad", "sum"),
        "received": ("has_grad", "sum"),
        "flowed": (lambda part: pc.and_(pc.is_finite(part["norm"]), pc.greater(part["norm"], 0)), "sum"),
        "seq": ("seq", "min"),
        "epoch": ("epoch", "min"),
        "iteration": ("iteration", "min"),
    }
    rows = totals(matcher.reader, "grad_stats", ["optimizer_id", "model", "parameter"], results, using=["norm"])
    if rows.empty:
        raise failure(f"{what} has nothing to look at: no optimizer stepped while recording.")
    return rows.fillna({"flowed": 0, "model": ""}).sort_values("seq")


def assert_gradients_finite(recording: Reader) -> None:
    matcher = Matcher(recording)
    if not _gradient_totals(matcher, "assert_gradients_finite").received.any():
        raise failure("assert_gradients_finite has nothing to look at: no parameter had a gradient at any step.")
    for part in matcher.reader.chunks("grad_stats", None, [("nonfinite", ">", 0)]):
        if len(part):
            rows = to_pandas(part)
            rows = rows[rows.timestamp == rows.timestamp.iloc[0]]
            row = next(rows.itertuples())
            counts = listing((f"{r.parameter} ({r.nonfinite} of {r.numel} values)" for r in rows.itertuples()), 8)
            around = rows_around(_process(matcher, row.process), row.seq)
            raise failure(
                "Expected finite gradients.", f"The first NaN or infinity was at {place(row)}, in {counts}.", *around
            )


def assert_gradients_flow(recording: Reader, patterns: Sequence[str]) -> None:
    matcher = Matcher(recording)
    rows = _gradient_totals(matcher, "assert_gradients_flow")
    chosen = [] if patterns else [rows[rows.trainable > 0]]
    for pattern in patterns:
        found = rows[
            [
                _matches(row.parameter, pattern) or _matches(f"{row.model}.{row.parameter}", pattern)
                for row in rows.itertuples()
            ]
        ]
        if found.empty:
            raise failure(
                f"No optimizer that stepped holds a parameter matching {pattern!r}. {nearest(pattern, rows.parameter)}"
            )
        chosen.append(found)
    rows = pd.concat(chosen).drop_duplicates()
    if rows.empty:
        raise failure("assert_gradients_flow has nothing to look at: no parameter is trainable.")
    lines = []
    for row in rows[rows.flowed == 0].itertuples():
        why = (
            "it is frozen"
            if not row.trainable
            else "its gradient was zero or non-finite"
            if row.received
            else "its gradient was None"
        )
        lines.append(
            f"  {row.parameter}: {why} in all {plural(row.steps, 'step')}, from epoch {row.epoch}, iteration "
            f"{row.iteration}"
        )
    if lines:
        expected = (
            f"Expected a non-zero gradient, at some step, for {', '.join(patterns) or 'every trainable parameter'}."
        )
        raise failure(expected, *lines[:12], *[f"  and {len(lines) - 12} more"] * (len(lines) > 12))


def _matches(name: str, pattern: str) -> bool:
    """A glob, or the name of a module that the parameter is in."""
    return fnmatchcase(name, pattern) or name == pattern or name.startswith(f"{pattern}.")
