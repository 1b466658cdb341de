"""Splitting a batch into its samples, and reducing each leaf of a sample to one number."""

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from event_recorder.interrupts import tolerating
from event_recorder.introspect.python.values import children, is_number_list, items_of
from event_recorder.introspect.torch.tensors import (
    dtype_name,
    host_number,
    is_array,
    is_tensor,
    on_host,
    plain,
    unobserved,
)

#: Of a larger leaf, this many values of each sample are hashed, evenly spaced along every axis.
MOST_VALUES = 1024
_MOST_LEAVES = 16
_MOST_DEPTH = 4
_VARIETY_SAMPLES = 9
#: Hashing copies each value at up to 24 bytes.
_SAMPLES_AT_ONCE = 256
#: The dtypes whose values float32 would round.
_EXACT_TYPES = {"float64": "float64", **dict.fromkeys(["int32", "uint32", "int64", "uint64"], "int64")}
#: Odd multipliers, so that a change in any one value changes the sum modulo 2**64. Two for each 64-bit value.
_WEIGHTS = np.random.default_rng(0).integers(0, 2**64, 2 * MOST_VALUES, np.uint64) | np.uint64(1)

Keys = NDArray[np.uint64]
Holds = Literal["label", "number", "floats", "bytes", "integers", "text"]


class Leaf(NamedTuple):
    holds: Holds
    #: One for each sample: the bits of a single number as float64, else a hash.
    keys: Keys
    #: Of one sample.
    shape: tuple[int, ...] = ()
    #: The different values within one sample: the median over the first few.
    variety: int = 0
    #: Where each row has its 1, if all rows are one-hot.
    hot: Keys | None = None


class Samples(NamedTuple):
    size: int
    leaves: dict[str, Leaf]
    #: No value was left out, so samples with equal keys are equal.
    exact: bool


class OnDevice(Exception):
    """Reading the batch would make the host wait."""


@unobserved
def split(batch: object, most: int, first: Samples | None) -> Samples | None:
    """Up to `most` samples. None if the batch has no batch axis, as a list of records has none.

    What is dear to find out is looked for in the `first` batch of a pass, and in the others only if it was there.
    """
    columns: dict[str, Any] = {}
    exact = _collect(batch, "", columns, _MOST_DEPTH)
    if not columns or len(columns) > _MOST_LEAVES:
        return None
    size = _batch_size(list(columns.values()))
    leaves = {}
    for path, column in columns.items():
        if len(column) == size and size:
            known = None if first is None else first.leaves.get(path)
            leaves[path] = _reduce(column if size <= most else column[:most], known)
    exact = exact and len(leaves) == len(columns)
    exact = exact and all(math.prod(leaf.shape) <= MOST_VALUES for leaf in leaves.values())
    return Samples(min(size, most), leaves, exact) if leaves else None


@unobserved
def nonfinite_positions(batch: object, size: int) -> list[int]:
    """Where the samples with NaN or infinity are, in a batch of this size that torch has collated."""
    columns: dict[str, Any] = {}
    with tolerating(OnDevice):
        _collect(batch, "", columns, _MOST_DEPTH)
    broken = set()
    for column in columns.values():
        is_as_collated = is_tensor(column) and len(column) == size and column.is_contiguous()
        if is_as_collated and column.is_floating_point():
            broken |= {place for place, sample in enumerate(column) if not sample.double().isfinite().all()}
    return sorted(broken)


def _collect(value: object, path: str, columns: dict[str, Any], depth: int) -> bool:
    """Add the leaves that have a first axis, as plain tensors, arrays or lists of text. Returns whether all had."""
    if is_array(value):
        readable = _readable(value)
        if readable is not None:
            columns[path] = readable
        return readable is not None
    items = items_of(value)
    if items and type(items[0]) is str and set(map(type, items)) == {str}:
        columns[path] = items
        return True
    if items and type(items[0]) in (int, float) and is_number_list(items):
        columns[path] = np.array([host_number(item) for item in items], float)
        return True
    inner = children(value, _MOST_LEAVES + 1) if depth else None
    if inner is None or len(inner) > _MOST_LEAVES:
        return value is None
    prefix = path and f"{path}."
    return all([_collect(item, prefix + key, columns, depth - 1) for key, item in inner])  # noqa: C419 (visits all)


def _readable(array: Any) -> Any:
    if not is_tensor(array):
        values = np.asarray(array)
        return values if values.ndim and values.size and values.dtype.kind in "biuf" else None
    tensor = plain(array) if array.layout is torch.strided else None
    if tensor is None or not tensor.ndim or not tensor.numel() or tensor.is_complex():
        return None
    if not on_host(tensor):
        raise OnDevice
    return tensor


def _batch_size(columns: list[Any]) -> int:
    """The length that most leaves have. In a tie the first leaf decides."""
    lengths = [len(column) for column in columns]
    return max(lengths, key=lengths.count)


def _reduce(column: Any, known: Leaf | None) -> Leaf:
    if not is_array(column):
        return Leaf("text", np.array([hash(text) for text in column], np.int64).view(np.uint64))
    shape, dtype = tuple(column.shape[1:]), dtype_name(column)
    if math.prod(shape) == 1:
        numbers = _copy(column, "float64").reshape(-1)
        return Leaf("number", numbers.view(np.uint64), shape)
    if math.prod(shape) > MOST_VALUES:
        column = column[_spaced(shape)]
    holds: Holds = "bytes" if dtype == "uint8" else "integers"
    if "float" in dtype:
        holds = "floats"
    exact_type = _EXACT_TYPES.get(dtype, "float32")
    variety = _variety(_rows(column[:_VARIETY_SAMPLES], exact_type)) if known is None else known.variety
    may_be_one_hot = len(shape) == 1 and variety == 2 and (known is None or known.hot is not None)
    keys, hot = [], []
    for start in range(0, len(column), _SAMPLES_AT_ONCE):
        rows = _rows(column[start : start + _SAMPLES_AT_ONCE], exact_type)
        words = rows.view(np.uint32)
        keys.append(words @ _WEIGHTS[: words.shape[1]])
        if may_be_one_hot and (places := _hot(rows)) is not None:
            hot.append(places)
    return Leaf(holds, np.concatenate(keys), shape, variety, np.concatenate(hot) if len(hot) == len(keys) else None)


def _rows(samples: Any, dtype: str) -> NDArray[Any]:
    return _copy(samples, dtype).reshape(len(samples), -1)


def _copy(column: Any, dtype: str) -> NDArray[Any]:
    """`numpy()` on the user's own tensor would forbid resizing it from then on."""
    if is_tensor(column):
        return column.to(getattr(torch, dtype), copy=True, memory_format=torch.contiguous_format).numpy()
    return np.array(column, dtype, order="C")


@lru_cache(maxsize=64)
def _spaced(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Slices that leave at most `MOST_VALUES` of each sample. They make a view, whatever the tensor's strides."""
    kept = list(shape)
    while math.prod(kept) > MOST_VALUES:
        longest = kept.index(max(kept))
        kept[longest] = kept[longest] * 3 // 4
    return slice(None), *(slice(None, None, math.ceil(size / few)) for size, few in zip(shape, kept, strict=True))


def _variety(rows: NDArray[Any]) -> int:
    counts = sorted(len(set(row)) for row in rows.tolist())
    return counts[len(counts) // 2]


def _hot(rows: NDArray[Any]) -> Keys | None:
    if not ((rows == 1).sum(axis=1) == 1).all() or np.count_nonzero(rows) != len(rows):
        return None
    hot: Keys = rows.argmax(axis=1).astype(np.float64).view(np.uint64)
    return hot
