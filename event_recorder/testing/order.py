"""Assertions on what came after what."""

from functools import partial

import numpy as np
import pandas as pd

from event_recorder.errors import SettingError
from event_recorder.storage.reader import Reader
from event_recorder.testing.assertions import count
from event_recorder.testing.explain import failure, place
from event_recorder.testing.matching import Matcher, as_selector
from event_recorder.testing.scopes import NEVER, Seqs, Violation, assert_in_each, seqs_of
from event_recorder.testing.selectors import Selector
from event_recorder.text import plural

__tracebackhide__ = True


def assert_order(recording: Reader, *values: object, each: str | None = None, engine: object = None) -> None:
    """Each selector occurs after the one before it, and not already before that one.

    With `each="epoch"` or `"iteration"` this must hold in every epoch or iteration of `engine` (by default the
    outermost), the rows of the engines nested in it included.
    """
    if len(values) < 2:
        raise SettingError("assert_order needs at least two selectors")
    selectors = [as_selector(value) for value in values]
    expected = ", then ".join(map(repr, selectors))
    assert_in_each(recording, expected, selectors, partial(_out_of_order, selectors), each, engine)


def assert_followed_by(recording: Reader, a: object, b: object) -> None:
    """`a` occurs, and each `a` is followed by a `b` before the next `a`."""
    first, second = selectors = [as_selector(a), as_selector(b)]
    expected = f"every {first!r} to be followed by {second!r} before the next"
    assert_in_each(recording, expected, selectors, partial(_not_followed, first, second), None, None)
    if not count(recording, first):
        background = Matcher(recording).background(recording, [first])
        raise failure(f"Expected {expected}.", f"There was nothing to look at: {first!r} did not occur.", *background)


def _out_of_order(selectors: list[Selector], found: list[pd.DataFrame], scopes: pd.DataFrame) -> Violation | None:
    """Each selector must match after the one before it, and not already before that. All scopes advance together."""
    begin = scopes.begin.to_numpy(np.int64)
    end = scopes.end.to_numpy(np.int64)
    reached = begin - 1
    of_earlier_selectors = np.empty(0, np.int64)
    violations = []
    for index, (selector, rows) in enumerate(zip(selectors, found, strict=True)):
        previous = selectors[index - 1]
        seqs = seqs_of(rows)
        following = _first_after(seqs, reached)
        earliest = _first_after(seqs[~np.isin(seqs, of_earlier_selectors)], begin - 1)  # a row may be asked for twice
        too_early = earliest < reached
        missing = following >= end
        for scope in np.flatnonzero(too_early | missing)[:1]:
            seq = max(reached[scope], begin[scope])
            if too_early[scope]:
                seq = earliest[scope]
                what = f"came before {previous!r}, at {place(rows[seqs == seq].iloc[0])}"
            elif index:
                what = f"did not occur after {previous!r}"
            else:
                what = "did not occur"
            violations.append(Violation(int(scope), [f"{selector!r} {what}."], int(seq)))
        reached = np.where(missing, reached, following)
        of_earlier_selectors = np.append(of_earlier_selectors, seqs)
    return min(violations, key=lambda violation: violation.scope, default=None)


def _not_followed(first: Selector, second: Selector, found: list[pd.DataFrame], _: pd.DataFrame) -> Violation | None:
    leaders, followers = found
    seqs = seqs_of(leaders)
    alone = np.flatnonzero(_first_after(seqs_of(followers), seqs) >= _first_after(seqs, seqs))
    if not len(alone):
        return None
    index = alone[0]
    limit = "the recording ended"
    if index + 1 < len(leaders):
        limit = f"the next {first!r}, at {place(leaders.iloc[index + 1])}"
    text = (
        f"It broke {len(alone):,} of {plural(len(leaders), 'time')}, first at {place(leaders.iloc[index])}: "
        f"{second!r} did not occur before {limit}."
    )
    return Violation(0, [text], int(seqs[index]))


def _first_after(seqs: Seqs, positions: Seqs) -> Seqs:
    return np.append(seqs, NEVER)[np.searchsorted(seqs, positions, "right")]
