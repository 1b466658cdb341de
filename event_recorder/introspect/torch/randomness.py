"""The state of the global random number generators. Looking draws no number and starts no CUDA context."""

import random
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from event_recorder.introspect.torch.devices import CPU, rng_state_of

#: Where in its block of numbers a Mersenne Twister stands until its first draw: seeded, and for NumPy, unseeded.
_UNUSED_POSITIONS = (624, 623)


class Generator(NamedTuple):
    name: str
    fingerprint: str
    #: A number has been drawn since it was seeded; None if that cannot be told.
    has_drawn: bool | None = None


def generators(accelerators: Iterable[torch.device] = ()) -> Iterator[Generator]:
    """Those of torch, NumPy and Python, and of these accelerators, which hold a model and so are in use."""
    for device in (CPU, *accelerators):
        if (state := rng_state_of(device)) is not None:
            yield Generator("torch" if device.type == "cpu" else str(device), _hash(state))
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        twister = numpy_random.get_state(legacy=False)["state"]
        if "pos" in twister:
            fingerprint = _hash(twister["key"].tobytes(), twister["pos"])
            yield Generator("NumPy", fingerprint, twister["pos"] not in _UNUSED_POSITIONS)
    _, words, _ = random.getstate()
    yield Generator("Python", _hash(array("I", words).tobytes()), words[-1] != _UNUSED_POSITIONS[0])


def _hash(state: bytes, position: int = 0) -> str:
    return f"{zlib.crc32(state, position):08x}"
