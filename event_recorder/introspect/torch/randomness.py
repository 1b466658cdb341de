"""The state of the global random number generators. Looking draws no number and starts no CUDA context."""

import random
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator

import torch

from event_recorder.introspect.torch.devices import CPU, rng_state_of
from event_recorder.schema import Row

#: Where in its block of numbers a Mersenne Twister stands until its first draw: seeded, and for NumPy, unseeded.
_UNUSED_POSITIONS = (624, 623)


def generators(accelerators: Iterable[torch.device] = ()) -> Iterator[Row]:
    """Those of torch, NumPy and Python, and of these accelerators, which hold a model and so are in use.

    Each is a row of `snapshots`. Its `progress` is 1 if a number has been drawn since it was seeded.
    """
    for device in (CPU, *accelerators):
        if (state := rng_state_of(device)) is not None:
            yield {"subject": "torch" if device.type == "cpu" else str(device), "fingerprint": _hash(state)}
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        twister = numpy_random.get_state(legacy=False)["state"]
        if "pos" in twister:
            fingerprint = _hash(twister["key"].tobytes(), twister["pos"])
            has_drawn = twister["pos"] not in _UNUSED_POSITIONS
            yield {"subject": "NumPy", "fingerprint": fingerprint, "progress": int(has_drawn)}
    _, words, _ = random.getstate()
    has_drawn = words[-1] != _UNUSED_POSITIONS[0]
    yield {"subject": "Python", "fingerprint": _hash(array("I", words).tobytes()), "progress": int(has_drawn)}


def _hash(state: bytes, position: int = 0) -> str:
    return f"{zlib.crc32(state, position):08x}"
