"""Statistics of arrays in main memory with NumPy, block by block while each is in the cache."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from event_recorder.introspect.torch.tensors import Array
from event_recorder.stats.blocks import blocks, size_of
from event_recorder.stats.columns import MAX, MEAN, MIN, NORM, STATISTICS, STD
from event_recorder.stats.columns import Floats as Floats

#: Float32 sums over this many values stay within 1e-6, and BLAS does them without waking its threads.
_ROW = 8192
_BLOCK = 16 * _ROW
#: Small arrays are stacked up to this many values. The copy and its source fit in the cache together.
_STACK = 8 * _ROW
_ONES = np.ones((_ROW, 1), np.float32)


def statistics(arrays: Sequence[Array]) -> Floats:
    """One row of `STATISTICS` for each dense array. None may be empty."""
    sizes = [size_of(array) for array in arrays]
    moments = np.empty((4, len(arrays)))
    small: defaultdict[object, list[int]] = defaultdict(list)
    with np.errstate(all="ignore"):
        for index, array in enumerate(arrays):
            if sizes[index] > _ROW:
                moments[:, index] = _moments(array)
            else:
                small[array.shape, array.dtype].append(index)
        for alike in small.values():
            size = sizes[alike[0]]
            for start in range(0, len(alike), _STACK // size):
                chosen = alike[start : start + _STACK // size]
                rows = _stacked([arrays[index] for index in chosen]).reshape(-1, size)
                moments[:, chosen] = *_sums(rows), rows.min(1), rows.max(1)
        found, doubtful = _finish(moments, np.array(sizes, np.float64))
        for index in np.flatnonzero(doubtful).tolist():
            found[index] = _in_float64(arrays[index], found[index, MIN], found[index, MAX])
    return found


def as_floats(block: Array) -> NDArray[Any]:
    """A bounded block as flat float32 or float64 values, whichever holds them. Complex ones count by magnitude."""
    if isinstance(block, np.ndarray):
        if block.dtype.kind == "c":
            block = np.abs(block)
        is_narrow = np.can_cast(block.dtype, np.float32)
        return block.astype(np.float32 if is_narrow else np.float64, copy=False).reshape(-1)
    block = block.detach()
    if block.is_complex():
        block = block.abs()
    is_narrow = block.dtype is torch.float32 or block.element_size() < 4
    dtype = torch.float32 if is_narrow else torch.float64
    # `.numpy()` on the user's own storage would forbid resizing it from now on.
    return (np.from_dlpack(block) if _is_shareable(block) else block.to(dtype, copy=True).numpy()).reshape(-1)


def _is_shareable(tensor: torch.Tensor) -> bool:
    """Whether NumPy can view its values as they lie."""
    if tensor.dtype not in (torch.float32, torch.float64) or tensor.is_neg():
        return False
    # Before torch 2.7, asking whether memory is pinned creates a CUDA context.
    return not (torch.cuda.is_initialized() and tensor.is_pinned())


def _float_blocks(array: Array) -> Iterator[NDArray[Any]]:
    if isinstance(array, torch.Tensor) and _is_shareable(array):
        array = np.from_dlpack(array.detach())  # NumPy slices faster
    return map(as_floats, blocks(array, _BLOCK))


def _stacked(arrays: list[Any]) -> NDArray[Any]:
    if isinstance(arrays[0], np.ndarray):
        return as_floats(np.array(arrays))
    return as_floats(torch.stack(arrays, out=arrays[0].new_empty(0)))  # autocast leaves alone what has an `out`


def _sums(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sum of squares and the sum of each row."""
    stacked = rows[:, None, :]
    return (stacked @ rows[:, :, None]).ravel(), (stacked @ _ONES[: rows.shape[1]]).ravel()


def _moments(array: Array) -> tuple[float, ...]:
    """Sum of squares, sum, minimum and maximum."""
    parts = []
    ends: list[float] = []
    for block in _float_blocks(array):
        whole = len(block) - len(block) % _ROW
        if whole:
            parts.append(_sums(block[:whole].reshape(-1, _ROW)))
        if whole < len(block):
            parts.append(_sums(block[None, whole:]))
        ends += block.min(), block.max()
    squares, total = np.concatenate(parts, axis=1).sum(1, np.float64)
    extremes = np.array(ends)  # Python's `min` would drop a NaN
    return squares, total, extremes.min(), extremes.max()


def _finish(moments: Floats, sizes: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Turn moments into statistics, and say which rows float32 may have spoilt."""
    squares, sums, lows, highs = moments
    mean = sums / sizes
    mean_square = squares / sizes
    variance = mean_square - mean * mean
    constant = lows == highs
    found = np.zeros((len(sizes), STATISTICS))
    found[:, NORM], found[:, MIN], found[:, MAX] = np.sqrt(squares), lows, highs
    found[:, MEAN] = np.where(constant, lows, mean)
    found[:, STD] = np.where(constant, 0, np.sqrt(variance))
    # Overflow, underflow, a non-finite value, or a mean that dwarfs the spread.
    sound = (squares < 1e37) & (mean_square > 1e-30) & (constant | (variance > 1e-2 * mean_square))
    return found, ~(sound | (constant & (lows == 0)))


def _in_float64(array: Array, low: float, high: float) -> tuple[float, ...]:
    """The slow way, scaled to at most 1, for what `_finish` doubts."""
    if not (math.isfinite(low) and math.isfinite(high)):
        nonfinite = sum(len(block) - np.count_nonzero(np.isfinite(block)) for block in _float_blocks(array))
        return abs(low) + abs(high), low, high, low + high, math.nan, float(nonfinite)
    size, scale = size_of(array), max(abs(low), abs(high))

    def scaled() -> Iterator[Floats]:
        return (np.divide(block, scale, dtype=np.float64) for block in _float_blocks(array))

    mean = sum(block.sum() for block in scaled()) / size
    variance = sum(np.square(block - mean).sum() for block in scaled()) / size
    norm = math.sqrt((variance + mean * mean) * size)
    return norm * scale, low, high, mean * scale, math.sqrt(variance) * scale, 0
