"""Statistics of what layers return and losses receive. On a device they are computed there, with no wait.

Callers must be `unobserved`.
"""

import math
from collections.abc import Sequence

import torch

from event_recorder.introspect.torch.tensors import plain
from event_recorder.stats.blocks import every_nth

#: Shares are taken of this many evenly spaced values.
_SAMPLE = 4096
#: Sums along an axis are taken at this many places on each other axis.
_PLACES = 8
_SATURATED_WITHIN = 0.01


def sample_of(values: torch.Tensor) -> torch.Tensor:
    """The step shares no factor with the size, so that it does not always hit one channel or column."""
    step = math.ceil(values.numel() / _SAMPLE)
    while math.gcd(step, values.numel()) != 1:
        step += 1
    return every_nth(values, step)


def readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Its values, if there are any and torch can compute with them."""
    values = None if tensor is None or tensor.layout is not torch.strided else plain(tensor)
    if values is None or not values.numel():
        return None
    values = values.abs() if values.is_complex() else values.resolve_neg()
    is_common = values.dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return values if is_common or (values.is_floating_point() and values.element_size() > 1) else None


def zero_and_saturated(values: torch.Tensor, bounds: tuple[float, float] | None) -> list[torch.Tensor | None]:
    sample = sample_of(values).float()
    zeros = (sample == 0).float().mean()
    if bounds is None:
        return [zeros, None]
    low, high = bounds
    margin = _SATURATED_WITHIN * (high - low)
    return [zeros, ((sample < low + margin) | (sample > high - margin)).float().mean()]


def rows_differ(values: torch.Tensor) -> torch.Tensor | None:
    if not values.ndim or len(values) < 2:
        return None
    return (values.amin(0) != values.amax(0)).any()


def distribution_errors(values: torch.Tensor, axis: int) -> list[torch.Tensor | None]:
    """How far the values along an axis are from being probabilities, and from being log-probabilities."""
    corner = values[tuple(slice(None if other == axis else _PLACES) for other in range(values.ndim))].float()
    return [(corner.sum(axis) - 1).abs().max(), corner.logsumexp(axis).abs().max()]


def counted_range(indices: torch.Tensor, counted: torch.Tensor) -> list[torch.Tensor | None]:
    """The smallest and largest of the class indices that are counted. They are infinite if none is."""
    values = indices.float()
    return [values.masked_fill(~counted, math.inf).min(), values.masked_fill(~counted, -math.inf).max()]


def shift_matches(
    inputs: Sequence[torch.Tensor], target: torch.Tensor, counted: torch.Tensor
) -> list[torch.Tensor | None]:
    """The largest shares of the targets that equal one of these sequences at the same position, and at the next."""
    same, following = [], []
    for sequences in inputs:
        if sequences.ndim < 2 or sequences.is_floating_point() != target.is_floating_point():
            continue
        for axis in (0, 1):
            length = sequences.shape[axis] - 1
            if length < 2:
                continue
            head, tail = sequences.narrow(axis, 0, length), sequences.narrow(axis, 1, length)
            if target.numel() == sequences.numel():
                aligned, mask = (each.reshape(sequences.shape).narrow(axis, 0, length) for each in (target, counted))
            elif target.numel() == head.numel():  # the loss has dropped the last prediction
                aligned, mask = (each.reshape(head.shape) for each in (target, counted))
            else:
                continue
            same.append(_share(aligned == head, mask))
            following.append(_share(aligned == tail, mask))
    return [torch.stack(shares).max() if shares else None for shares in (same, following)]


def column_match(inputs: Sequence[torch.Tensor], target: torch.Tensor, *, rescaled: bool) -> torch.Tensor | None:
    """How closely a column of one of these tables repeats the targets, from 0 to 1; on any scale if `rescaled`."""
    matches = []
    for table in inputs:
        if table.ndim != 2 or not table.is_floating_point() or table.shape[1] < 2 or len(table) != target.numel():
            continue
        columns, wanted = table.float(), target.reshape(-1, 1).float()
        centred, centred_wanted = columns - columns.mean(0), wanted - wanted.mean()
        match = (centred * centred_wanted).sum(0).abs() / (centred.norm(dim=0) * centred_wanted.norm())
        if not rescaled:
            match = match * (columns == wanted).all(0)
        matches.append(match.nan_to_num(0, 0, 0).max())
    return torch.stack(matches).max() if matches else None


def _share(matches: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    return (matches & counted).sum() / counted.sum().clamp(min=1)


def sees_next(weights: torch.Tensor, floor: float, length: int) -> torch.Tensor:
    """Among the positions that are not padding, the share that the position before attends to."""
    square = weights.expand(*weights.shape[:-2], length, length)
    ahead = (square.diagonal(1, -2, -1) > floor).sum()
    own = (square.diagonal(0, -2, -1)[..., 1:] > floor).sum()
    return (ahead / own.clamp(min=1)).clamp(max=1)
