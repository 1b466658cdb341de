"""`assert_order`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from event_recorder.errors import SettingError
from event_recorder.storage.reader import Reader
from event_recorder.testing.explain import attachments, failure, place, rows_around
from event_recorder.testing.matching import Matcher, as_selector
from event_recorder.testing.selectors import Selector

__tracebackhide__ = True

_NEVER = np.iinfo(np.int64).max
_OPENS = {"epoch": ["EPOCH_STARTED"], "iteration": ["GET_BATCH_STARTED", "ITERATION_STARTED"]}
_CLOSES = {"epoch": ["STARTED", "COMPLETED"], "iteration": ["STARTED", "EPOCH_STARTED", "EPOCH_COMPLETED", "COMPLETED"]}


def assert_order(recording: Reader, values: Sequence[Any], each: str | None, engine: Any) -> None:
    each = each if each is None else str(each).strip().lower()
    if each not in (None, *_OPENS):
        raise SettingError(f"each must be 'epoch', 'iteration' or None, not {each!r}")
    if len(values) < 2:
        raise SettingError("assert_order needs at least two selectors")
    selectors, matcher = [as_selector(value) for value in values], Matcher(recording)
    filters, owner = [matcher.filter(selector) for selector in selectors], matcher.engine_filter(engine)
    expected = f"Expected {', then '.join(map(repr, selectors))}{f' in every {each}' if each else ''}."
    looked = False
    for reader in matcher.processes:
        scopes, nested = _scopes(reader, each, owner if engine is not None else None)
        if len(scopes):
            looked = True
            seqs = [
                matcher.rows(reader, s, chosen & nested).seq.to_numpy(int)
                for s, chosen in zip(selectors, filters, strict=True)
            ]
            if problem := _first_problem(reader, selectors, seqs, scopes, each):
                rank = [f"On rank {reader.manifests[0].global_rank}:"] * (len(matcher.processes) > 1)
                raise failure(expected, *rank, *problem, *attachments(reader, selectors))
    if not looked:
        raise failure(
            expected,
            f"There was nothing to look at: no {each or 'event'} was "
            f"recorded{' for that engine' * (engine is not None)}.",
        )


def _scopes(reader: Reader, each: str | None, owner: Any) -> tuple[pd.DataFrame, Any]:
    """The stretches of `seq`, from `begin` to `end`, in each of which the order must hold; and which rows count."""
    columns = ["seq", "engine", "engine_id", "engine_run", "epoch", "iteration"]
    if each is None and owner is None:
        return reader.table("events", columns).head(1).assign(begin=0, end=_NEVER), pc.scalar(True)
    owner = pc.field("parent_seq").is_null() if owner is None else owner
    runs = reader.table("runs", ["seq", "engine_id", "action"], owner)
    # Engines that run on other threads at the same time are not nested.
    inner = reader.table("runs", ["engine_id"], pc.field("parent_seq").is_valid()).engine_id
    counted = owner | pc.field("engine_id").isin([*inner, *runs.engine_id, -1])
    if each is None:
        ends = np.append(runs.seq[runs.action != "start"].to_numpy(int), _NEVER)
        during = pc.scalar(False)
        for begin in runs.seq[runs.action == "start"].tolist() if len(runs) < 200 else ():
            during |= (pc.field("seq") >= begin) & (pc.field("seq") <= int(ends[np.searchsorted(ends, begin)]))
        counted &= owner | during if len(runs) < 200 else True
        return reader.table("events", columns, owner).head(1).assign(begin=0, end=_NEVER), counted

    marks = reader.table("events", [*columns, "event"], owner & pc.field("event").isin(_OPENS[each] + _CLOSES[each]))
    # A fetch that finds the data at an end opens no iteration.
    key = ["engine_id", "engine_run", "epoch", each] if each == "iteration" else ["seq"]
    marks["opens"] = marks.event.isin(_OPENS[each])
    marks["real"] = (
        (marks.event == _OPENS[each][-1]).groupby([marks[name] for name in key], dropna=False).transform("any")
    )
    marks = marks[~marks.duplicated([*key, "opens"]) | ~marks.opens]
    marks = marks.assign(begin=marks.seq, end=marks.groupby("engine_id").seq.shift(-1).fillna(_NEVER))
    return marks[marks.opens & marks.real], counted


def _first_problem(
    reader: Reader, selectors: list[Selector], seqs: list[Any], scopes: pd.DataFrame, each: str | None
) -> list[str]:
    """Each selector must match after the one before it, and not already before that."""
    begin, end = scopes.begin.to_numpy(int), scopes.end.to_numpy(int)
    position, taken = begin - 1, np.empty(0, int)
    problems = []
    for index, own in enumerate(seqs):
        following = np.append(own, _NEVER)[np.searchsorted(own, position, "right")]
        others = own[~np.isin(own, taken)]  # an event may be asked for twice
        earliest = np.append(others, _NEVER)[np.searchsorted(others, begin)]
        broken = np.flatnonzero((earliest < position) | (following >= end))
        if len(broken):
            at = broken[0]
            problems.append(
                (at, index, earliest[at] if earliest[at] < position[at] else None, max(position[at], begin[at]))
            )
        position, taken = np.where(following < end, following, position), np.append(taken, own)
    if not problems:
        return []
    at, index, early, reached = min(problems, key=lambda problem: problem[:2])
    selector, scope = selectors[index], next(scopes.iloc[at:].itertuples())
    seq = int(reached if early is None else early)
    if early is not None:
        row = next(reader.table(selector.table, ["engine", "epoch", "iteration"], [("seq", "==", seq)]).itertuples())
        what = f"{selector!r} came before {selectors[index - 1]!r}, at {place(row)}."
    else:
        what = f"{selector!r} did not occur" + (f" after {selectors[index - 1]!r}." if index else ".")
    stretch = f"epoch {scope.epoch} of {scope.engine}" if each == "epoch" else place(scope)
    heading = f"It first broke in {stretch}: {what}" if each else what
    return [heading, *rows_around(reader, seq, [selector.table for selector in selectors])]
