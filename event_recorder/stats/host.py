"""Statistics of arrays in main memory, tuned to read each value once while it is in the cache."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

#: Float32 sums over this many values stay within 1e-6, and BLAS does them without waking its threads.
ROW = 8192
BLOCK = 16 * ROW
_ONES = np.ones((ROW, 1), np.float32)


def _sums(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    stacked = rows[:, None, :]
    return (stacked @ rows[:, :, None]).ravel(), (stacked @ _ONES[: rows.shape[1]]).ravel()


def row_moments(rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Sum of squares, sum, minimum and maximum of each row of at most `ROW` values."""
    return *_sums(rows), rows.min(1), rows.max(1)


def moments(blocks: Iterable[NDArray[Any]]) -> tuple[float, ...]:
    """The same four, for one tensor that comes as flat blocks."""
    parts = []
    ends: list[float] = []
    for block in blocks:
        whole = len(block) - len(block) % ROW
        if whole:
            parts.append(_sums(block[:whole].reshape(-1, ROW)))
        if whole < len(block):
            parts.append(_sums(block[None, whole:]))
        ends += block.min(), block.max()
    squares, sums = np.concatenate(parts, axis=1).sum(1, np.float64)
    extremes = np.array(ends)  # Python's `min` would drop a NaN
    return squares, sums, extremes.min(), extremes.max()


def finish(raw: Floats, counts: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Turn moments into norm, min, max, mean, std and non-finite count, and say which rows float32 may have spoilt."""
    squares, sums, lows, highs = raw.T
    mean = sums / counts
    mean_square = squares / counts
    variance = mean_square - mean * mean
    constant = lows == highs
    stats = np.zeros((len(raw), 6))
    stats[:, 0], stats[:, 1], stats[:, 2] = np.sqrt(squares), lows, highs
    stats[:, 3], stats[:, 4] = np.where(constant, lows, mean), np.where(constant, 0, np.sqrt(variance))
    # Overflow, underflow, a non-finite value, or a mean that dwarfs the spread.
    sound = (squares < 1e37) & (mean_square > 1e-30) & (constant | (variance > 1e-2 * mean_square))
    return stats, ~(sound | (constant & (lows == 0)))


def exact(blocks: Callable[[], Iterable[NDArray[Any]]], count: int, low: float, high: float, mean: float) -> Floats:
    """The slow way, in float64 and scaled, for what `finish` doubts."""
    if not (math.isfinite(low) and math.isfinite(high)):
        nonfinite = sum(len(block) - np.count_nonzero(np.isfinite(block)) for block in blocks())
        return np.array([abs(low) + abs(high), low, high, mean, math.nan, nonfinite])
    scale = max(abs(low), abs(high))
    mean = sum(np.divide(block, scale, dtype=np.float64).sum() for block in blocks()) / count
    variance = sum(np.square(np.divide(block, scale, dtype=np.float64) - mean).sum() for block in blocks()) / count
    norm = math.sqrt((variance + mean * mean) * count)
    return np.array([norm * scale, low, high, mean * scale, math.sqrt(variance) * scale, 0])
