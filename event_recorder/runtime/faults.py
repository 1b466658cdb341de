"""Faults of the recorder's own: one warning, the recording is marked incomplete, and training goes on."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from event_recorder.errors import RecorderError, is_device_failure, warn
from event_recorder.identity import ByIdentity, callable_name
from event_recorder.interrupts import raise_if_interruption
from event_recorder.runtime.lanes import local
from event_recorder.runtime.stream import stream

P = ParamSpec("P")
T = TypeVar("T")

#: Raise instead of warning, as tests want.
strict = False
_warned: ByIdentity[bool] = ByIdentity()


def report(what: str, error: Exception) -> None:
    raise_if_interruption(error)
    if type(error).__name__ == "OutOfMemoryError":  # torch's: the run needs that memory, so a measurement is skipped
        return
    if strict and isinstance(error, RecorderError):
        raise error
    iteration = local.lane.scope.root.iteration
    when = "" if iteration is None else f" at iteration {iteration}"
    reason = f"{what} failed{when}: {type(error).__name__}: {error}"
    is_ours = not is_device_failure(error)
    if not is_ours:  # operations run late, so it surfaces in whichever call comes next
        reason = f"the device failed{when} or before: {str(error).splitlines()[0]}"
    unwarned = [sink for sink in stream.sinks if not _warned.get(sink)]
    for sink in unwarned:
        _warned.put(sink, True)
        sink.note_incomplete(reason)
    if strict and is_ours:
        raise RecorderError(reason) from error
    if unwarned:
        outcome = "Training goes on, but the recording is incomplete" if is_ours else "Its last numbers are missing"
        warn(f"{reason}. {outcome}.")


def contained(probe: Callable[P, T]) -> Callable[P, T | None]:
    """Keep a probe's own failure away from training. It then returns None."""

    @functools.wraps(probe)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return probe(*args, **kwargs)
        except Exception as error:
            report(callable_name(probe), error)
            return None

    return guarded
