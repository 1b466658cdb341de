"""A fingerprint of a set of weights. It is the same for a model, a copy of it and its saved state."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from event_recorder.introspect.torch.tensors import LAZY_DEVICES, plain, unobserved
from event_recorder.stats.blocks import every_nth

#: Recordings are compared by their fingerprints, so this may never change.
_SAMPLE = 256
#: Fewer values than this may be alike by chance.
_LEAST_COMPARED = 32


@unobserved
def weights_fingerprint(tensors: Iterable[torch.Tensor]) -> str | None:
    """`layout-values`: a hash of the tensors' shapes, and one of evenly spaced values. None if none can be read.

    Neither names nor order count, since wrappers change the first and file formats the second.
    """
    layout = 0
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for values in _readable(tensors):
        layout += zlib.crc32(repr(tuple(values.shape)).encode())
        samples.setdefault(values.device, []).append(_sample(values))
    if not samples:
        return None
    content = sum(map(_sum_of_hashes, samples.values()))
    return f"{layout % 2**16:04x}-{content % 2**32:08x}"


@unobserved
def weight_samples(tensors: Iterable[torch.Tensor], count: int = 8) -> list[NDArray[np.float32]]:
    """Copies of a few values of the first weight matrices, by which `are_unrelated` can tell them again."""
    matrices = (values for values in _readable(tensors) if values.ndim > 1 and values.numel() >= _LEAST_COMPARED)
    return [_sample(values).to("cpu", copy=True).numpy() for values in islice(matrices, count)]


def are_unrelated(before: list[NDArray[np.float32]], after: list[NDArray[np.float32]]) -> bool:
    """Whether all were drawn anew. Rounding, pruning and further training leave them correlated."""
    if not before or [len(sample) for sample in before] != [len(sample) for sample in after]:
        return False
    with np.errstate(all="ignore"):
        cosines = [(a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()) for a, b in zip(before, after, strict=True)]
    return not any(cosine > 0.5 for cosine in cosines) and any(cosine <= 0.5 for cosine in cosines)


def _readable(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for values in map(plain, tensors):
        if values is not None and values.is_floating_point() and values.device.type not in LAZY_DEVICES:
            yield values


def _sample(values: torch.Tensor) -> torch.Tensor:
    step = -(-values.numel() // _SAMPLE) | 1  # odd, so that it does not keep to one column
    return every_nth(values, step).float()


def _sum_of_hashes(samples: list[torch.Tensor]) -> int:
    joined = torch.cat(samples).cpu().numpy()  # one transfer for each device
    total = start = 0
    for sample in samples:
        end = start + sample.numel()
        total += zlib.crc32(joined[start:end].data)
        start = end
    return total
