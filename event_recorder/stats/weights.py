"""Samples of weights, and their fingerprint, which is the same for a model, a copy of it and its saved state."""

import zlib
from collections.abc import Iterable
from itertools import accumulate, pairwise

import torch

from event_recorder.introspect.torch.tensors import plain, unobserved
from event_recorder.stats.blocks import every_nth
from event_recorder.stats.device import widest

#: Recordings are compared by their fingerprints, so this may never change.
_SAMPLE = 256


@unobserved
def weights_fingerprint(tensors: Iterable[torch.Tensor]) -> str | None:
    """`layout-values`: a hash of the tensors' shapes, and one of evenly spaced values. None if none can be read.

    Neither names nor order count, since wrappers change the first and file formats the second.
    """
    layout = 0
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for values in map(plain, tensors):
        if values is None or not values.is_floating_point():
            continue
        layout += zlib.crc32(repr(tuple(values.shape)).encode())
        samples.setdefault(values.device, []).append(_spaced(values).float())
    if not samples:
        return None
    content = sum(map(_sum_of_hashes, samples.values()))
    return f"{layout % 2**16:04x}-{content % 2**32:08x}"


@unobserved
def sample_of(weights: torch.Tensor) -> torch.Tensor | None:
    """A copy of some evenly spaced values. None if there are no floats to read."""
    values = plain(weights)
    if values is None or not values.numel() or not values.is_floating_point():
        return None
    return _spaced(values).to(widest(values), copy=True)


def _spaced(values: torch.Tensor) -> torch.Tensor:
    step = -(-values.numel() // _SAMPLE) | 1  # odd, so that it does not keep to one column
    return every_nth(values, step)


def _sum_of_hashes(samples: list[torch.Tensor]) -> int:
    joined = torch.cat(samples).cpu().numpy()  # one transfer for each device
    ends = accumulate((sample.numel() for sample in samples), initial=0)
    return sum(zlib.crc32(joined[start:end].data) for start, end in pairwise(ends))
