"""Assertions on how often something occurred."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from event_recorder.errors import SettingError
from event_recorder.storage.reader import Reader
from event_recorder.testing.explain import failure, place, rows_around
from event_recorder.testing.matching import Matcher, as_selector
from event_recorder.testing.scopes import Violation, assert_in_each, seqs_of
from event_recorder.text import listing, plural

__tracebackhide__ = True


def sequence(recording: Reader, engine: object = None) -> list[str]:
    """The names of the events in order: of all engines, or of one given as an object or a name."""
    matcher = Matcher(recording)
    names: list[str] = matcher.reader.arrow("events", ["event"], matcher.engine_filter(engine))["event"].to_pylist()
    return names


def count(recording: Reader, selector: object) -> int:
    selector = as_selector(selector)
    matcher = Matcher(recording)
    return len(matcher.rows(matcher.reader, selector, matcher.filter(selector)))


def assert_count(
    recording: Reader, selector: object, n: int, *, each: str | None = None, engine: object = None
) -> None:
    """The selector occurs `n` times in all, or in every epoch or iteration, as for `assert_order`."""
    selector = as_selector(selector)
    if each is not None:
        expected = f"{selector!r} {plural(n, 'time')}"
        assert_in_each(recording, expected, [selector], partial(_miscounted, n), each, engine)
        return
    if engine is not None:
        raise SettingError(
            "engine= says whose epochs or iterations each= means; without each=, give it to the selector"
        )
    matcher = Matcher(recording)
    rows = matcher.rows(matcher.reader, selector, matcher.filter(selector))
    if len(rows) == n:
        return
    wanted = plural(n, "time") if n else "never"
    lines = [f"Expected {selector!r} {wanted}, but found it {plural(len(rows), 'time')}."]
    if len(rows):
        text, row = _where_found(rows, n)
        lines += [*text, *rows_around(matcher.process(row.process), row.seq, [selector.table])]
    raise failure(*lines, *matcher.background(matcher.reader, [selector]))


def assert_never(recording: Reader, selector: object) -> None:
    """It does not occur. A handler that raised, or is still running, was called all the same."""
    selector = as_selector(selector)
    assert_count(recording, selector, 0)
    columns = dict(selector.columns)
    if selector.function == "handler" and columns.get("status") == "ran":
        for status in ("raised", "unfinished"):
            assert_count(recording, replace(selector, columns=tuple((columns | {"status": status}).items())), 0)


def _miscounted(n: int, found: list[pd.DataFrame], scopes: pd.DataFrame) -> Violation | None:
    (rows,) = found
    starts = np.searchsorted(seqs_of(rows), scopes.begin.to_numpy(np.int64))
    stops = np.searchsorted(seqs_of(rows), scopes.end.to_numpy(np.int64))
    wrong = np.flatnonzero(stops - starts != n)
    if not len(wrong):
        return None
    scope = int(wrong[0])
    within = rows.iloc[starts[scope] : stops[scope]]
    in_all = plural(len(scopes), scopes.unit.iloc[0])
    lines = [f"it occurred {plural(len(within), 'time')}. The count is wrong in {len(wrong):,} of {in_all}."]
    if within.empty:
        return Violation(scope, lines, int(scopes.begin.iloc[scope]))
    text, row = _where_found(within, n)
    return Violation(scope, lines + text, int(row.seq))


def _where_found(rows: pd.DataFrame, n: int) -> tuple[list[str], pd.Series]:
    """Sentences that say where the rows are, and the row at which their count went wrong."""
    lines = []
    by_epoch = rows.groupby(["engine", "epoch"]).size()
    if len(by_epoch) > 1:
        counts = [f"{times} in epoch {epoch} of {engine}" for (engine, epoch), times in by_epoch.items()]
        lines.append(f"By epoch: {listing(counts, 6)}.")
    which = "first one too many" if len(rows) > n else "last one"
    row = rows.iloc[min(n, len(rows) - 1)]
    return [*lines, f"The {which} was at {place(row)}."], row
