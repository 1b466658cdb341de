"""Numbers over time."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Curve:
    """A number over time, in order of `seq`. `iteration` counts as the engine that gave the number does."""

    seq: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    iteration: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    values: Floats = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, chosen: Any) -> "Curve":
        """By a slice, a mask or positions."""
        return Curve(self.seq[chosen], self.iteration[chosen], self.values[chosen])

    def with_values(self, values: Floats) -> "Curve":
        return replace(self, values=values)

    def mean(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.values.mean())

    def at(self, iterations: Ints) -> Floats:
        """The first value in each of these iterations, or NaN."""
        known, first = np.unique(self.iteration, return_index=True)
        position = np.searchsorted(known, iterations)
        is_known = np.append(known, -1)[position] == iterations
        return np.where(is_known, np.append(self.values[first], np.nan)[position], np.nan)

    def per_iteration(self, how: Literal["sum", "mean", "first", "last"] = "sum") -> "Curve":
        """One entry for each iteration."""
        if how == "last":
            return self[np.diff(self.iteration, append=-1) != 0]
        starts = np.flatnonzero(np.diff(self.iteration, prepend=-1))
        if how == "first":
            return self[starts]
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(self.values, starts)
        return self[starts].with_values(sums / np.diff(starts, append=len(self)) if how == "mean" else sums)


def joined(curves: Iterable[Curve]) -> Curve:
    parts = [Curve(), *curves]
    whole = Curve(
        np.concatenate([part.seq for part in parts]),
        np.concatenate([part.iteration for part in parts]),
        np.concatenate([part.values for part in parts]),
    )
    return whole[np.argsort(whole.seq, kind="stable")]
