"""The first row of a table in which two processes differ, read a part at a time."""

import operator
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from event_recorder.compare.tolerances import Mask, Tolerance
from event_recorder.schema import Compared, Row
from event_recorder.storage.reader import Reader

#: A row of each run. None stands for a run that has no more.
Pair = tuple[Row | None, Row | None]

_PLACE = ("seq", "parent_seq", "engine", "iteration", "root_iteration")
#: A fingerprint is a sum of up to so many terms, whose errors add up.
_FINGERPRINT_TERMS = 1024


def first_mismatch(
    a: Reader, b: Reader, table: str, compared: Compared, chosen: pc.Expression, tolerance: Tolerance
) -> Pair | None:
    columns = [*_PLACE, *compared.labels, *compared.numbers]
    for left, right in _side_by_side(a.in_order(table, columns, chosen), b.in_order(table, columns, chosen)):
        if left is None or right is None:
            return _row(left, 0), _row(right, 0)
        for position in np.flatnonzero(_differences(left, right, compared, tolerance))[:1]:
            return _row(left, position), _row(right, position)
    return None


def _row(rows: pa.Table | None, position: int) -> Row | None:
    return None if rows is None else dict(rows.slice(position, 1).to_pylist()[0])


def _differences(left: pa.Table, right: pa.Table, compared: Compared, tolerance: Tolerance) -> Mask:
    differs = np.zeros(len(left), bool)
    for name in ("iteration", *compared.labels):
        if left[name].equals(right[name]):
            continue
        same = tolerance.allows_summaries if name == "after_text" else operator.eq
        unequal = np.array(
            [not same(*pair) for pair in zip(left[name].to_pylist(), right[name].to_pylist(), strict=True)]
        )
        if name == "after_text" and "after_number" in compared.numbers:  # a number is judged as one, below
            unequal &= pc.or_(left["after_number"].is_null(), right["after_number"].is_null()).to_numpy()
        differs |= unequal
    for name in compared.numbers:
        # A mean or a fingerprint can be near zero by cancellation, so its tolerance goes by the values' spread.
        by_spread = name in ("mean", "fingerprint") and "std" in compared.numbers
        scale = np.nan_to_num(_floats(left["std"])) if by_spread else 0
        terms = _FINGERPRINT_TERMS if name == "fingerprint" else 1
        differs |= tolerance.exceeded(_floats(left[name]), _floats(right[name]), scale, terms)
    return differs


def _floats(column: pa.ChunkedArray) -> NDArray[np.float64]:
    return np.asarray(column.to_numpy(), float)


def _side_by_side(a: Iterator[pa.Table], b: Iterator[pa.Table]) -> Iterator[tuple[pa.Table | None, pa.Table | None]]:
    """Stretches of equal length; at last, what one side has left beside None."""
    left, right = next(a, None), next(b, None)
    while left is not None and right is not None:
        count = min(len(left), len(right))
        yield left.slice(0, count), right.slice(0, count)
        left = left.slice(count) if len(left) > count else next(a, None)
        right = right.slice(count) if len(right) > count else next(b, None)
    if left is not None or right is not None:
        yield left, right
