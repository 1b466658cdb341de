"""The `cpu_times` table, which tells a run that was slow from one that had to share its cores."""

from event_recorder.interrupts import tolerating
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel


def install(patches: Patches) -> None:
    register(patches, CpuTimes)


class CpuTimes(Probe):
    channel = Channel.OUTPUT

    _at_start: tuple[int, int] | None = None

    def run_started(self) -> None:
        if self.run.outermost is None:
            self._at_start = scheduler_times()

    def run_ended(self, outcome: str) -> None:
        if self._at_start is not None and (now := scheduler_times()) is not None:
            write_row("cpu_times", {"running_ns": now[0] - self._at_start[0], "waiting_ns": now[1] - self._at_start[1]})


def scheduler_times() -> tuple[int, int] | None:
    """The nanoseconds that this thread has spent on a core, and waiting for one."""
    with tolerating(OSError, ValueError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        running, waiting, *_ = map(int, file.read().split())
        return running, waiting
    return None
