"""A weighted sum of evenly spaced values. Unlike the statistics, it changes when values are reordered."""

import math
from functools import cache

import numpy as np
import torch

from event_recorder.introspect.torch.tensors import Array, on_host
from event_recorder.stats import device, host
from event_recorder.stats.blocks import every_nth, size_of

#: Recordings are compared by their fingerprints, so neither of these may ever change.
_SAMPLE = 1024
_GOLDEN = 0.6180339887498949
_WEIGHTS = 1 + np.arange(_SAMPLE) * _GOLDEN % 1


def fingerprint_of(array: Array) -> float | torch.Tensor:
    """That of a dense array that is not empty. Non-finite values count as zero."""
    step = -(-size_of(array) // _SAMPLE) | 1  # odd, so that it does not keep to one column or channel
    sample = every_nth(array if isinstance(array, np.ndarray) else array.detach(), step)
    if isinstance(sample, np.ndarray) or on_host(sample):
        with np.errstate(all="ignore"):
            return _weighted_sum(np.array(host.as_floats(sample), np.float64))
    real = sample.abs() if sample.is_complex() else sample
    wide = real.to(device.widest(real), copy=True).nan_to_num_(0.0, 0.0, 0.0)
    return wide.mul_(_weights_on(wide.device, wide.dtype)[: len(wide)]).sum()


def _weighted_sum(sample: host.Floats) -> float:
    weights = _WEIGHTS[: len(sample)]
    total = float(np.einsum("i,i", sample, weights))
    if math.isfinite(total):
        return total
    return float(np.einsum("i,i", np.nan_to_num(sample, posinf=0, neginf=0), weights))


@cache
def _weights_on(where: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return 1 + torch.arange(_SAMPLE, device=where, dtype=dtype) * _GOLDEN % 1
