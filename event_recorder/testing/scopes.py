"""The epochs or iterations in each of which an assertion must hold, and the search through them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from event_recorder.errors import SettingError
from event_recorder.storage.reader import Reader
from event_recorder.testing.explain import failure, place, rows_around
from event_recorder.testing.matching import Matcher
from event_recorder.testing.selectors import Selector
from event_recorder.views.tables import OUTERMOST

__tracebackhide__ = True

Seqs = NDArray[np.int64]

NEVER = np.iinfo(np.int64).max
_PLACE = ["seq", "engine", "engine_id", "engine_run", "epoch", "iteration"]
#: The events with which an epoch or iteration begins, and the others that end it.
_OPENS = {"epoch": ["EPOCH_STARTED"], "iteration": ["GET_BATCH_STARTED", "ITERATION_STARTED"]}
_CLOSES = {"epoch": ["STARTED", "COMPLETED"], "iteration": ["STARTED", "EPOCH_STARTED", "EPOCH_COMPLETED", "COMPLETED"]}


class Violation(NamedTuple):
    #: The position of the scope in which the assertion broke.
    scope: int
    lines: list[str]
    #: The row that the failure points at.
    seq: int


#: Finds the first violation in one process, from each selector's rows and the scopes.
Search = Callable[[list[pd.DataFrame], pd.DataFrame], Violation | None]


def assert_in_each(
    recording: Reader, expected: str, selectors: Sequence[Selector], search: Search, each: str | None, engine: object
) -> None:
    """`search` finds nothing in any epoch or iteration of `engine`. Without `each`, a whole process is one scope."""
    if each is not None:
        each = str(each).strip().lower()
        if each not in _OPENS:
            raise SettingError(f"each must be 'epoch', 'iteration' or None, not {each!r}")
        expected += f" in every {each}"
    heading = f"Expected {expected}."
    matcher = Matcher(recording)
    filters = [matcher.filter(selector) for selector in selectors]
    owner = OUTERMOST if engine is None else matcher.engine_filter(engine)

    looked = False
    for reader in matcher.processes:
        scopes = _whole_run(reader, owner) if each is None else _scopes(reader, each, owner)
        if scopes.empty:
            continue
        looked = True
        found = [matcher.rows(reader, *pair) for pair in zip(selectors, filters, strict=True)]
        if each is not None or engine is not None:
            found = _within_engines(reader, owner, found)
        violation = search(found, scopes)
        if violation is None:
            continue
        lines = [heading]
        if len(matcher.processes) > 1:
            lines.append(f"On rank {reader.manifests[0].global_rank}:")
        what, *details = violation.lines
        lines += [_lead_in(scopes.iloc[violation.scope], each) + what, *details]
        lines += rows_around(reader, violation.seq, [selector.table for selector in selectors])
        raise failure(*lines, *matcher.background(reader, selectors))
    if not looked:
        whose = "" if engine is None else " for that engine"
        raise failure(heading, f"There was nothing to look at: no {each or 'event'} was recorded{whose}.")


def seqs_of(rows: pd.DataFrame) -> Seqs:
    seqs: Seqs = rows.seq.to_numpy(np.int64)
    return seqs


def _lead_in(scope: Any, each: str | None) -> str:
    if each is None:
        return ""
    where = f"epoch {scope.epoch} of {scope.engine}" if each == "epoch" else place(scope)
    return f"It first broke in {where}: "


def _whole_run(reader: Reader, owner: pc.Expression) -> pd.DataFrame:
    return reader.table("events", _PLACE, owner).head(1).assign(begin=0, end=NEVER)


def _scopes(reader: Reader, each: str, owner: pc.Expression) -> pd.DataFrame:
    """Each epoch or iteration, which its `unit` says, with the `seq` of its `begin` and `end`."""
    marks = reader.table("events", [*_PLACE, "event"], owner & pc.field("event").isin(_OPENS[each] + _CLOSES[each]))
    marks["opens"] = marks.event.isin(_OPENS[each])
    marks["happened"] = True
    if each == "iteration":
        # It begins with its fetch, if there is one. A fetch that finds the data at an end begins none.
        key = ["engine_id", "engine_run", "epoch", "iteration"]
        started = marks.event == "ITERATION_STARTED"
        marks["happened"] = started.groupby([marks[name] for name in key], dropna=False).transform("any")
        marks = marks[~(marks.opens & marks.duplicated([*key, "opens"]))]
    marks = marks.assign(unit=each, begin=marks.seq, end=marks.groupby("engine_id").seq.shift(-1).fillna(NEVER))
    return marks[marks.opens & marks.happened]


def _within_engines(reader: Reader, owner: pc.Expression, found: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Keep the rows of the chosen engines, and of the engines nested in their runs."""
    own_engines = reader.table("events", ["engine_id"], owner).engine_id.dropna().unique()
    # An engine that only runs at the same time, on another thread, is not nested.
    nested_engines = reader.table("runs", ["engine_id"], ~OUTERMOST).engine_id.unique()
    runs = reader.table("runs", ["seq", "action"], owner)
    starts = runs.seq[runs.action == "start"].to_numpy(np.int64)
    ends = runs.seq[runs.action != "start"].to_numpy(np.int64)
    running_before_recording = runs.empty or runs.action.iloc[0] != "start"

    def is_within(rows: pd.DataFrame) -> pd.Series:
        seqs = seqs_of(rows)
        running = running_before_recording + np.searchsorted(starts, seqs) - np.searchsorted(ends, seqs)
        return rows.engine_id.isin(own_engines) | (rows.engine_id.isin(nested_engines) & (running > 0))

    return [rows[is_within(rows)] for rows in found]
