"""Statistics of tensors on an accelerator: computed there, in few operations and bounded memory, with no wait.

Tensors of one shape are stacked as the rows of a float32 workspace, and each operation serves all rows. The last
arithmetic is left to the host, which has float64.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic

import numpy as np
import torch

from event_recorder.introspect.torch.devices import free_bytes
from event_recorder.stats.blocks import blocks
from event_recorder.stats.columns import MAX, MEAN, MIN, NONFINITE, NORM, STATISTICS, STD, Floats
from event_recorder.stats.numbers import Numbers
from event_recorder.stats.pooling import pooled

#: The one large temporary. Seven of a transformer's 1024 x 4096 matrices fit in it.
WORKSPACE_BYTES = 112 * 2**20
_SMALLEST_WORKSPACE_BYTES = 2**20
_ASK_EVERY_S = 2.0

#: When each device was last asked, and how many bytes it had free.
_free: dict[torch.device, tuple[float, int | None]] = {}


def widest(tensor: torch.Tensor) -> torch.dtype:
    """The widest floats that its device is sure to have. MPS and some XPUs lack float64."""
    return torch.float64 if tensor.device.type in ("cuda", "cpu") else torch.float32


def add_statistics(numbers: Numbers, tensors: Sequence[tuple[int, torch.Tensor]]) -> None:
    """Start computing the statistics of dense tensors, none of them empty, for the given rows of `numbers`."""
    groups: defaultdict[tuple[torch.device, torch.dtype], list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for row, tensor in tensors:
        dtype = torch.float64 if tensor.dtype in (torch.float64, torch.complex128) else torch.float32
        groups[tensor.device, dtype].append((row, tensor.detach() if tensor.requires_grad else tensor))
    for (device, dtype), members in groups.items():
        try:
            _add_group(numbers, members, dtype, _workspace_bytes(device) // dtype.itemsize)
        except torch.cuda.OutOfMemoryError:  # these rows stay null
            _free.pop(device, None)


def _workspace_bytes(device: torch.device) -> int:
    """A run that just fits must still fit. Asking the driver is slow, so its answer is used for a while."""
    asked_at, free = _free.get(device, (-math.inf, None))
    if monotonic() - asked_at > _ASK_EVERY_S:
        free = free_bytes(device)
        _free[device] = monotonic(), free
    if free is None:
        return WORKSPACE_BYTES
    return min(WORKSPACE_BYTES, max(free // 4, _SMALLEST_WORKSPACE_BYTES))


def _add_group(numbers: Numbers, members: list[tuple[int, torch.Tensor]], dtype: torch.dtype, capacity: int) -> None:
    rows: list[int] = []
    sizes: list[int] = []
    results = []
    for stack_rows, stack in _stacks(members, capacity):
        rows += stack_rows
        sizes += [stack[0].numel()] * len(stack)
        results.append(_reduce(stack, dtype))
    columns = [torch.cat(column) for column in zip(*results, strict=True)] if len(results) > 1 else results[0]
    numbers.expect(torch.cat(columns, dim=1), partial(_finish, rows, np.array(sizes, np.float64)))


def _stacks(members: list[tuple[int, torch.Tensor]], capacity: int) -> Iterator[tuple[list[int], list[torch.Tensor]]]:
    """Tensors of one shape that fit in the workspace together, with their rows. A larger one comes in blocks."""
    alike: defaultdict[tuple[torch.Size, torch.dtype], list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for row, tensor in members:
        alike[tensor.shape, tensor.dtype].append((row, tensor))
    for (shape, dtype), group in alike.items():
        limit = capacity // 8 if dtype.is_complex else capacity  # magnitudes take temporaries of their own
        count = limit // shape.numel()
        if count:
            for start in range(0, len(group), count):
                chosen = group[start : start + count]
                yield [row for row, _ in chosen], [tensor for _, tensor in chosen]
        else:
            for row, tensor in group:
                for block in blocks(tensor, limit):
                    yield [row], [block]


def _reduce(stack: list[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Columns of minimum, maximum, scale, scaled mean, scaled variance and non-finite count."""
    if stack[0].is_complex():
        stack = [tensor.abs() for tensor in stack]
    first = stack[0]
    workspace = torch.empty((len(stack), *first.shape), dtype=dtype, device=first.device)
    if len(stack) == 1:
        workspace.copy_(first)
    elif first.dtype in (dtype, torch.float16, torch.bfloat16):
        torch.stack(stack, out=workspace)
    else:  # `stack` refuses to convert the rarer dtypes
        for slot, tensor in zip(workspace, stack, strict=True):
            slot.copy_(tensor)
    rows = workspace.view(len(stack), -1)
    low, high = torch.aminmax(rows, dim=1, keepdim=True)
    # In float32, squares overflow from 1e19 and vanish below 1e-23. Scaled values are safe, and finite ones stay so.
    scale = (high - low).nan_to_num_(nan=1.0)
    variance, mean = torch.var_mean(rows.div_(scale), dim=1, correction=0, keepdim=True)
    # Only a finite value minus itself is zero. `isfinite().sum()` would copy the values at 8 bytes each.
    nonfinite = torch.linalg.vector_norm(rows.sub_(rows), ord=0, dim=1, keepdim=True)
    return low, high, scale, mean, variance, nonfinite


def _finish(rows: list[int], sizes: Floats, arrived: Floats, values: Floats) -> None:
    low, high, scale, scaled_mean, scaled_variance, nonfinite = arrived.T
    finite = np.isfinite(low) & np.isfinite(high)
    varies = finite & (low != high)
    found = np.empty((len(rows), STATISTICS))
    found[:, MIN], found[:, MAX] = low, high
    found[:, MEAN] = np.select([varies, finite], [scaled_mean * scale, low], low + high)
    found[:, STD] = np.select([varies, finite], [np.sqrt(scaled_variance) * scale, 0], np.nan)
    found[:, NORM] = np.where(finite, np.hypot(found[:, MEAN], found[:, STD]) * np.sqrt(sizes), abs(low) + abs(high))
    found[:, NONFINITE] = np.where(finite, 0, nonfinite)
    values[rows, :STATISTICS] = found
    for row in np.flatnonzero(np.bincount(rows) > 1):  # it came in blocks
        is_block = np.equal(rows, row)
        values[row, :STATISTICS] = pooled(found[is_block], sizes[is_block])
