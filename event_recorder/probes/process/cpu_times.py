"""The columns of `runs` that tell a run that was slow from one that had to share its cores."""

from event_recorder.interrupts import tolerating
from event_recorder.schema import Row


def core_times() -> Row:
    """The nanoseconds that this thread has spent on a core, and waiting for one. Empty except on Linux."""
    with tolerating(OSError, ValueError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        running, waiting, *_ = map(int, file.read().split())
        return {"running_ns": running, "waiting_ns": waiting}
    return {}


def core_times_since(start: Row) -> Row:
    if not start:
        return {}
    return {name: now - start[name] for name, now in core_times().items()}
