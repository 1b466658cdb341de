"""A matrix of results, some of which may still be on a device."""

import struct
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from event_recorder.introspect.torch.tensors import on_host, plain, unobserved
from event_recorder.stats.columns import Floats
from event_recorder.storage.journal.records import NULL, NULL_BITS

#: Given what has arrived from a device, and the matrix, it writes the one into the other.
Placer = Callable[[Floats, Floats], None]
_NULL_CELL = bytearray(struct.pack("d", NULL))


class Numbers:
    """It begins as bytes. The rows of a small step mostly stay so, which saves NumPy's cost for each call."""

    def __init__(self, rows: int, columns: int) -> None:
        self.cells = _NULL_CELL * (rows * columns)
        self._shape = rows, columns
        self._values: Floats | None = None
        #: Tensors that have yet to reach the host.
        self.waiting: list[tuple[Placer, torch.Tensor]] = []
        #: Applied in order, when all of `values` is there.
        self.then: list[Callable[[Floats], None]] = []

    @property
    def values(self) -> Floats:
        if self._values is None:
            self._values = np.ndarray(self._shape, np.float64, self.cells)
        return self._values

    @property
    def is_plain(self) -> bool:
        """Whether `cells` holds the result."""
        return self._values is None and not self.waiting and not self.then

    def put_column(self, column: int, values: Iterable[float]) -> None:
        """`values[:, column] = values`"""
        memoryview(self.cells).cast("d")[column :: self._shape[1]] = array("d", values)

    def put(self, index: Any, value: float | torch.Tensor | None) -> None:
        """`values[index] = value`, for a number or a small tensor on any device."""
        if value is None:
            self.values[index] = NULL
        elif issubclass(type(value), torch.Tensor):
            self._put_tensor(index, value)  # type: ignore[arg-type]
        else:
            self.values[index] = value

    @unobserved
    def _put_tensor(self, index: Any, given: torch.Tensor) -> None:
        tensor = plain(given)
        if tensor is None:
            self.values[index] = NULL
        elif on_host(tensor):
            self.values[index] = tensor.item() if tensor.numel() == 1 else tensor.tolist()
        else:
            self.expect(tensor.clone(), partial(_place_at, index))  # a copy, as it may be changed in place

    def expect(self, tensor: torch.Tensor, place: Placer) -> None:
        self.waiting.append((place, tensor))

    def put_from(self, index: Any, other: "Numbers", other_index: Any) -> None:
        """`values[index] = other.result()[other_index]`, without waiting for `other`, which is used up."""

        def copy(values: Floats, others: Floats) -> None:
            values[index] = others[other_index]

        if other.waiting:
            self.merge(other, copy)
        else:
            copy(self.values, other.result())

    def merge(self, other: "Numbers", write: Callable[[Floats, Floats], None]) -> None:
        """`write(values, other.result())`, after whatever these wait for, and without a wait. `other` is used up."""

        if not other.waiting and not self.waiting:
            with np.errstate(all="ignore"):
                write(self.values, other.result())
            return
        self.waiting += [(partial(_place_in, other, place), tensor) for place, tensor in other.waiting]
        other.waiting = []
        self.then.append(lambda values: write(values, other.result()))

    def when_complete(self, receive: Callable[[Floats], None]) -> None:
        """Call `receive(result())` now if that takes no wait, and else when the result is asked for."""

        if self.waiting:
            self.then.append(receive)
        else:
            receive(self.result())

    def tobytes(self) -> bytes:
        """`result().tobytes()`"""
        return bytes(self.cells) if self.is_plain else self.result().tobytes()

    def result(self) -> Floats:
        """The final matrix, waiting for the device if need be."""
        if self.waiting or self.then:
            with np.errstate(all="ignore"):
                for place, tensor in self.waiting:
                    place(_fetched(tensor), self.values)
                self.waiting.clear()
                while self.then:
                    self.then.pop(0)(self.values)
        return self.values


def is_null(values: Floats) -> NDArray[np.bool_]:
    nulls: NDArray[np.bool_] = values.view(np.uint64) == NULL_BITS
    return nulls


@unobserved
def _fetched(tensor: torch.Tensor) -> Floats:
    return tensor.cpu().double().numpy()


def _place_at(index: Any, arrived: Floats, values: Floats) -> None:
    values[index] = arrived.item() if arrived.size == 1 else arrived


def _place_in(numbers: Numbers, place: Placer, arrived: Floats, values: Floats) -> None:
    place(arrived, numbers.values)
