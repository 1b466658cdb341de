"""Writing rows whose numbers may be on a device, with one transfer for each step and no waiting."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from event_recorder.errors import is_device_failure
from event_recorder.identity import ByIdentity
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.rows import write_numbers, write_pending, write_site
from event_recorder.runtime.stream import Site, stream
from event_recorder.schema import Row
from event_recorder.stats.device import widest
from event_recorder.stats.numbers import Numbers

#: Rows are fetched at the end of each step, or after this many records outside one.
_MOST_WAITING = 64
_HOST_TYPES = frozenset({float, int, bool})
#: A copy's target is filled with this first. Any float32 holds it, and no statistic is likely to equal it.
_NOT_YET = -float.fromhex("0x1.badf00p+125")


class _Copy(NamedTuple):
    """All that one device sends in a step."""

    target: torch.Tensor
    #: Tells when it has arrived. None if it has already.
    event: Any


#: Takes a matrix of float64, once all of it is on the host.
Receiver = Callable[[bytes], object]
_Rows = list[tuple[Receiver, Numbers]]


@dataclass
class _Queue:
    waiting: _Rows = field(default_factory=list)
    under_way: deque[tuple[_Rows, list[_Copy]]] = field(default_factory=deque)


#: By lane rather than by thread: autograd's thread writes in the lane of the step that waits for it.
_queues: ByIdentity[_Queue] = ByIdentity()
#: Until then, as on a CPU, the end of a step has nothing to do.
has_used_device = False


def is_printing() -> bool:
    """A live trace prints rows as they come, so their numbers cannot follow later."""
    return any(sink.is_printer for sink in stream.sinks)


def emit(site: Site, numbers: Numbers) -> None:
    """Write the site's rows. Their numbers follow when they have reached the host."""
    if not numbers.waiting or is_printing():
        write_numbers(site, numbers.tobytes())
    else:
        fill(write_pending(site).fill, numbers)


def emit_values(site: Site, values: list[Any]) -> None:
    """As `emit`, for a few numbers, Nones or tensors of one value: the cells of the site's rows, row after row."""
    if _HOST_TYPES.issuperset(map(type, values)):
        write_numbers(site, array("d", values).tobytes())
    else:
        emit(site, _as_numbers(values))


def when_on_host(values: list[Any], receive: Callable[..., None]) -> None:
    """Call `receive(*values)` once those that are tensors have become numbers, without waiting for them."""
    if _HOST_TYPES.issuperset(map(type, values)):
        receive(*values)
    else:
        fill(lambda matrix: receive(*array("d", matrix)), _as_numbers(values))


def _as_numbers(values: list[Any]) -> Numbers:
    numbers = Numbers(1, len(values))
    for column, value in enumerate(values):
        numbers.put((0, column), value)
    return numbers


def emit_row(table: str, row: Row, column: str, tensor: torch.Tensor) -> None:
    """As `write_row`, where one column's number is on a device. This suits rare rows."""
    site = Site(table, row)
    write_site(site)
    when_on_host([tensor], lambda number: site.amend(**{column: number}))


def fill(receive: Receiver, numbers: Numbers) -> None:
    global has_used_device
    if not numbers.waiting:
        receive(numbers.tobytes())
        return
    has_used_device = True
    queue = _queues.setdefault(local.lane, _Queue)
    queue.waiting.append((receive, numbers))
    if len(queue.waiting) >= _MOST_WAITING:
        transfer()


@contained
def transfer(*, wait: bool = False) -> None:
    """Start copying what waits, and write what has arrived. With `wait`, write everything."""
    queue = _queues.get(local.lane)
    if queue is None:
        return
    try:
        if queue.waiting:
            rows, queue.waiting = queue.waiting, []
            queue.under_way.append((rows, _start_copies([numbers for _, numbers in rows])))
        while queue.under_way and all(_has_arrived(copy.event, wait) for copy in queue.under_way[0][1]):
            _deliver(queue.under_way.popleft()[0])
    except RuntimeError as error:
        if is_device_failure(error):
            _keep_what_has_arrived(queue)
        raise


def _deliver(rows: _Rows) -> None:
    for receive, numbers in rows:
        receive(numbers.tobytes())


def _has_arrived(event: Any, wait: bool) -> bool:
    if wait and event is not None:
        event.synchronize()
    return wait or event is None or bool(event.query())


@unobserved
def _keep_what_has_arrived(queue: _Queue) -> None:
    """A device that has failed answers no question, so the targets themselves must tell."""
    while queue.under_way:
        rows, copies = queue.under_way.popleft()
        if not any((copy.target == _NOT_YET).any() for copy in copies):
            _deliver(rows)


@unobserved
def _start_copies(matrices: list[Numbers]) -> list[_Copy]:
    """Replace each waiting tensor with its piece of one host copy for each device."""
    places: dict[torch.device, list[tuple[Numbers, int, torch.Tensor]]] = {}
    for numbers in matrices:
        for position, (_, tensor) in enumerate(numbers.waiting):
            places.setdefault(tensor.device, []).append((numbers, position, tensor))
    copies = []
    for pieces in places.values():
        copy = _start_copy(torch.cat([tensor.reshape(-1).to(widest(tensor)) for _, _, tensor in pieces]))
        parts = copy.target.split([tensor.numel() for _, _, tensor in pieces])
        for (numbers, position, tensor), part in zip(pieces, parts, strict=True):
            numbers.waiting[position] = (numbers.waiting[position][0], part.view(tensor.shape))
        copies.append(copy)
    return copies


def _start_copy(source: torch.Tensor) -> _Copy:
    if not source.is_cuda:  # only CUDA's streams are relied on: elsewhere the copy waits
        return _Copy(source.cpu(), None)
    target = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True).fill_(_NOT_YET)
    target.copy_(source, non_blocking=True)
    return _Copy(target, torch.cuda.current_stream(source.device).record_event())


def can_measure() -> bool:
    """While a CUDA graph is captured, any operation of ours would become part of it."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
