"""Statistics of many tensors and arrays at once, whatever their kind."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from event_recorder.introspect.torch import tensors
from event_recorder.introspect.torch.tensors import (
    Array,
    host_number,
    is_array,
    is_tensor,
    on_host,
    unobserved,
)
from event_recorder.stats import device, host, kernel
from event_recorder.stats.blocks import in_memory_order, size_of
from event_recorder.stats.columns import (
    FINGERPRINT,
    MAX,
    MAX_ABS,
    MIN,
    NONFINITE,
    NORM,
    PRESENT,
    SPARE,
    STATISTICS,
    Floats,
)
from event_recorder.stats.fingerprints import fingerprint_of
from event_recorder.stats.numbers import Numbers, is_null
from event_recorder.stats.pooling import pooled
from event_recorder.storage.journal.records import NULL

_KERNEL_DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_KERNEL_TYPES = (
    frozenset({np.ndarray, *(np.dtype(code).type for code in "?bhilqBHILQefd")}),
    torch.Tensor,
    torch.nn.Parameter,
    {getattr(torch, name): number for number, name in enumerate(_KERNEL_DTYPES) if hasattr(torch, name)},
)
_STATISTICS = bytes(range(STATISTICS))
_ALL = bytes(range(FINGERPRINT + 1))
_LARGEST = bytes([MAX_ABS])
_MAX_NESTING = 2

#: A plain list or tuple stands for all values of its members, which may be lists in turn.
Measurable: TypeAlias = "Array | float | list[Any] | tuple[Any, ...] | None"


@unobserved
def summarise(items: Sequence[Measurable], *, fingerprints: bool = False) -> Numbers:
    """One row for each item: its `STATISTICS`, its `FINGERPRINT` if asked for.

    Complex values count by magnitude. What cannot be read stays null.
    """
    return measure(items, _ALL if fingerprints else _STATISTICS)


def measure(items: Sequence[Measurable], columns: bytes) -> Numbers:
    """As `summarise`, with the caller's choice and order of columns. The caller must be `unobserved`."""
    numbers = Numbers(len(items), len(columns))
    if rows := _run_kernel(items, columns, numbers):
        others = [items[row] for row in rows]
        found = _summarise_items(others, FINGERPRINT in columns, depth=0)
        numbers.merge(found, partial(_arrange, list(rows), columns, [item is not None for item in others]))
    return numbers


def _run_kernel(items: Sequence[Measurable], columns: bytes, numbers: Numbers) -> Sequence[int]:
    """Fill the rows of ordinary items in main memory, and return the other rows."""
    if kernel.is_available and "cpu" in tensors.HOST_DEVICES:
        return kernel.summarise(items, columns, numbers.cells, _KERNEL_TYPES)
    return range(len(items))


def _arrange(rows: list[int], columns: bytes, present: list[bool], values: Floats, found: Floats) -> None:
    every_column = np.full((len(rows), SPARE), NULL)
    every_column[:, : found.shape[1]] = found
    largest = np.maximum(np.abs(found[:, MIN]), np.abs(found[:, MAX]))
    every_column[:, MAX_ABS] = np.where(is_null(found[:, MIN]), NULL, largest)
    every_column[:, PRESENT] = present
    places = [place for place, column in enumerate(columns) if column != SPARE]
    values[np.array(rows)[:, None], places] = every_column[:, [columns[place] for place in places]]


def _summarise_items(items: Sequence[Measurable], fingerprints: bool, depth: int) -> Numbers:
    numbers = Numbers(len(items), STATISTICS + fingerprints)
    arrays = [_as_array(item) for item in items]
    _summarise_arrays(arrays, numbers, fingerprints)
    for row, item in enumerate(items):
        if arrays[row] is None and (type(item) is list or type(item) is tuple) and depth < _MAX_NESTING:
            # On a device, each member's fingerprint would take operations of its own.
            is_here = all(on_host(member) for member in item if is_tensor(member))
            members = _summarise_items(item, fingerprints and is_here, depth + 1)
            numbers.merge(members, partial(_pool, row, np.array([_count(member) for member in item], np.float64)))
    return numbers


def _as_array(item: object) -> "Array | None":
    """Numbers, and lists of them, become arrays."""
    if is_array(item):
        return item
    members = item if type(item) is list or type(item) is tuple else [item]
    values = [None if is_array(member) else host_number(member) for member in members]
    return None if None in values else np.array(values, np.float64)


def _count(member: object, depth: int = 1) -> int:
    if type(member) is list or type(member) is tuple:
        return sum(_count(inner, depth + 1) for inner in member) if depth < _MAX_NESTING else len(member)
    return math.prod(tensors.shape_of(member)) if is_array(member) else 1


def _pool(row: int, sizes: Floats, values: Floats, members: Floats) -> None:
    if is_null(members[:, NORM]).any():
        return
    if not sizes.any():
        values[row, NORM] = values[row, NONFINITE] = 0
        return
    values[row, :STATISTICS] = pooled(members[sizes > 0], sizes[sizes > 0])
    if members.shape[1] > FINGERPRINT:
        values[row, FINGERPRINT] = fingerprint_of(members[:, FINGERPRINT])


def _summarise_arrays(arrays: "Sequence[Array | None]", numbers: Numbers, fingerprints: bool) -> None:
    in_memory: dict[int, Array] = {}
    on_devices: list[tuple[int, torch.Tensor]] = []
    for row, given in enumerate(arrays):
        if given is None or (dense := _dense(given)) is None:
            continue
        size = size_of(dense)
        if size == 0:
            numbers.values[row, NORM] = numbers.values[row, NONFINITE] = 0
        else:
            if fingerprints:
                numbers.put((row, FINGERPRINT), fingerprint_of(dense))
            distinct = in_memory_order(dense)
            if distinct is not dense and size_of(distinct) < size:
                numbers.then.append(partial(_with_repeats, row, size // size_of(distinct)))
            if isinstance(distinct, np.ndarray) or on_host(distinct):
                in_memory[row] = distinct
            else:
                on_devices.append((row, distinct))
        if is_tensor(given) and given.layout is not torch.strided and (zeros := given.numel() - size) > 0:
            numbers.then.append(partial(_with_implicit_zeros, row, size, zeros))
    if in_memory:
        numbers.values[list(in_memory), :STATISTICS] = _host_statistics(list(in_memory.values()))
    device.add_statistics(numbers, on_devices)


def _host_statistics(arrays: list[Array]) -> Floats:
    """The kernel gets a second chance, now that subclasses, shards and sparse tensors are unwrapped."""
    found = Numbers(len(arrays), STATISTICS)
    if rows := list(_run_kernel(arrays, _STATISTICS, found)):
        found.values[rows] = host.statistics([arrays[row] for row in rows])
    return found.values


@unobserved
def fingerprint(array: Array) -> float | torch.Tensor | None:
    """A weighted sum of evenly spaced values: unlike the statistics, it changes when they are reordered."""
    dense = _dense(array)
    return None if dense is None or size_of(dense) == 0 else fingerprint_of(dense)


def is_not_zero(tensor: torch.Tensor, most_values: int) -> bool | torch.Tensor:
    """Whether one of its first values is not zero. The caller must be `unobserved`."""
    largest = Numbers(1, 1)
    if 0 < tensor.numel() <= most_values and not _run_kernel([tensor], _LARGEST, largest):
        return any(largest.cells)
    values = tensors.plain(tensor)
    if values is None:
        return False
    while values.numel() > most_values:  # a view of its first part, as flattening could copy it
        rows = most_values * len(values) // values.numel()
        values = values[:rows] if rows else values[0]
    return (values != 0 if values.is_complex() else values).any()


def _dense(array: Array) -> "Array | None":
    """A view of its numbers that is safe to read, or None."""
    if not is_tensor(array):
        base = np.asarray(array)
        return base if base.dtype.kind in "biufc" else None
    return array if _is_ordinary(array) else tensors.plain(array)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it can be read as it is. Detaching each gradient would add hundreds of operations to a step."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_neg() or tensors.is_wrapper(tensor):
        return False
    is_numeric = tensors.name_of_dtype(tensor.dtype) in tensors.NUMERIC_DTYPES
    return is_numeric and not tensors.on_lazy_device(tensor) and tensors.has_memory(tensor)


def _with_repeats(row: int, repeats: int, values: Floats) -> None:
    values[row, NORM] *= math.sqrt(repeats)
    values[row, NONFINITE] *= repeats


def _with_implicit_zeros(row: int, stored: int, zeros: int, values: Floats) -> None:
    parts = np.zeros((2, STATISTICS))
    if stored:
        parts[0] = values[row, :STATISTICS]
    values[row, :STATISTICS] = pooled(parts, np.array([stored, zeros], np.float64))
