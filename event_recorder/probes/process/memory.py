"""The `memory` table, taken when an epoch ends."""

import sys

from event_recorder.interrupts import tolerating
from event_recorder.introspect.torch.devices import memory_of
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel

if sys.platform != "win32":
    import resource


def install(patches: Patches) -> None:
    register(patches, Memory)


class Memory(Probe):
    channel = Channel.OUTPUT

    def epoch_ended(self) -> None:
        row = {"peak_rss_bytes": _peak_rss()}
        if (memory := memory_of(self.run.models.accelerators())) is not None:
            row |= {"gpu_bytes": memory.held, "peak_gpu_bytes": memory.peak}
        write_row("memory", row)


def _peak_rss() -> int | None:
    if sys.platform == "win32":
        return None
    # On Linux, `ru_maxrss` begins at the peak of the process that launched this one.
    with tolerating(OSError, ValueError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        return int(status.read(4096).partition(b"VmHWM:")[2].split(maxsplit=1)[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
