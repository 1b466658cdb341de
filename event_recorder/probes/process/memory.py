"""The `memory` table: at the end of each epoch, and at steps that are frequent at first and then ever rarer."""

import mmap
import sys
from collections.abc import Sequence

import torch

from event_recorder.interrupts import tolerating
from event_recorder.introspect.torch.devices import memory_of
from event_recorder.probes.hooks import Probe
from event_recorder.runtime.rows import write_row
from event_recorder.runtime.schedule import is_milestone, is_watched
from event_recorder.schema import Channel, Row

if sys.platform != "win32":
    import resource


class Memory(Probe):
    channel = Channel.OUTPUT
    _rows = 0
    _devices: Sequence[torch.device] = ()

    def before_step(self, batch: object) -> None:
        if is_watched(self.run.schedule.steps) and self.run.outermost is None:
            self._write({"moment": "step", "host_bytes": _host_bytes()})

    def epoch_ended(self) -> None:
        row: Row = {"moment": "epoch", "peak_rss_bytes": _peak_rss()}
        if is_watched(self.run.schedule.epochs) and self.run.outermost is None:
            row["host_bytes"] = _host_bytes()
        self._write(row)

    def _write(self, row: Row) -> None:
        self._rows += 1
        if is_milestone(self._rows):  # it walks the models, which seldom move
            self._devices = self.run.models.accelerators()
        if (memory := memory_of(self._devices)) is not None:
            row |= {"gpu_bytes": memory.held, "peak_gpu_bytes": memory.peak}
        write_row("memory", row)


def _host_bytes() -> int:
    """Mapped files are left out where the system tells: they can be dropped, and the journal is one."""
    with tolerating(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE
    return _peak_rss() or 0


def _peak_rss() -> int | None:
    if sys.platform == "win32":
        return None
    # On Linux, `ru_maxrss` begins at the peak of the process that launched this one.
    with tolerating(OSError, ValueError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        return int(status.read(4096).partition(b"VmHWM:")[2].split(maxsplit=1)[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
