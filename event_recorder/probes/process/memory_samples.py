"""The `memory_samples` table: memory in use, often at first and then ever more rarely."""

import mmap
import sys

import torch

from event_recorder.interrupts import tolerating
from event_recorder.introspect.torch.devices import memory_of
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.run import Run
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import write_numbers
from event_recorder.runtime.schedule import is_milestone, is_watched
from event_recorder.runtime.stream import Site
from event_recorder.schema import Channel
from event_recorder.stats.numbers import Numbers

if sys.platform != "win32":
    import resource

_SITES = {moment: Site("memory_samples", {"moment": moment}) for moment in ("step", "epoch")}


def install(patches: Patches) -> None:
    register(patches, MemorySamples)


class MemorySamples(Probe):
    channel = Channel.OUTPUT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._samples = 0
        self._devices: list[torch.device] = []

    def before_step(self, batch: object) -> None:
        if is_watched(self.run.schedule.steps):
            self._write("step")

    def epoch_ended(self) -> None:
        if is_watched(self.run.schedule.epochs):
            self._write("epoch")

    def _write(self, moment: str) -> None:
        if self.run.outermost is not None:
            return
        self._samples += 1
        if is_milestone(self._samples):  # it walks the models, which seldom move
            self._devices = self.run.models.accelerators()
        on_devices = memory_of(self._devices)
        numbers = Numbers(1, 2)
        numbers.put((0, 0), _host_bytes())
        numbers.put((0, 1), on_devices and on_devices.held)
        write_numbers(_SITES[moment], numbers.result().tobytes())


def _host_bytes() -> int | None:
    """Mapped files are left out where the system tells: they can be dropped, and the journal is one."""
    if sys.platform == "win32":
        return None
    with tolerating(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
