"""The `errors` table: each exception that reaches an engine or ends the recording, once."""

import itertools
import struct
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import Any

from event_recorder.introspect.python.frames import is_users
from event_recorder.masking import mask_text
from event_recorder.probes.model.failures import failed_layer
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import Pending, write_pending
from event_recorder.runtime.session import Session
from event_recorder.runtime.stream import Site
from event_recorder.schema import Row
from event_recorder.text import shorten

_MAX_MESSAGE, _MAX_TRACEBACK = 10_000, 100_000


class _Propagating(threading.local):
    """The error on its way out through the engines. It is known by ids, as holding it would hold its frames."""

    row: Pending | None = None
    identity: tuple[int, ...] = ()
    last_written: tuple[int, ...] = ()
    last_number = 0


_propagating = _Propagating()
_numbers = itertools.count(1)


def install(patches: Patches) -> None:
    patches.set(active, "note_uncaught", note_uncaught)
    patches.hook(threading, "excepthook", _thread_ended)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        shell.events.register("post_run_cell", _cell_ended)
        patches.on_undo(shell.events.unregister, "post_run_cell", _cell_ended)


def _thread_ended(original: Original, ending: Any) -> None:
    _note_unhandled(ending.exc_value)
    original(ending)


def _cell_ended(result: Any) -> None:
    _note_unhandled(getattr(result, "error_in_exec", None))


def _note_unhandled(error: BaseException | None) -> None:
    """The program lives on, so the error counts only if it came out of an engine."""
    if error is not None and _propagating.last_written == _identity(error):
        note_uncaught(error, active.sessions)


def _identity(error: BaseException) -> tuple[int, ...]:
    origin: TracebackType | None = error.__traceback__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    return id(error), id(origin and origin.tb_frame), id(type(error))


@contained
def note_error(error: BaseException) -> None:
    """The row is written at once, in case the process dies; whether it was swallowed follows in `note_outcome`."""
    if _propagating.identity == _identity(error):
        return
    note_outcome(swallowed=False)
    described = traceback.TracebackException.from_exception(error)
    caught_in = error.__traceback__.tb_frame if error.__traceback__ else sys._getframe()
    described.stack[:0] = _callers_of(caught_in)
    users = [f"{frame.filename}:{frame.lineno}" for frame in described.stack if is_users(frame.filename)]
    row: Row = {
        "type": type(error).__name__,
        "message": mask_text(shorten(str(described), _MAX_MESSAGE)),
        "traceback": mask_text("".join(described.format())[-_MAX_TRACEBACK:]),
        "location": users[-1] if users else None,
        "number": next(_numbers),
        **(failed_layer(error) or {}),
    }
    _propagating.row, _propagating.identity = write_pending(Site("errors", row)), _identity(error)
    _propagating.last_written = _propagating.identity
    _propagating.last_number = row["number"]


def _callers_of(frame: FrameType) -> list[traceback.FrameSummary]:
    """A forked process still has its parent's frames, which Python would not print either."""
    callers = traceback.extract_stack(frame)[:-1]
    starts = [at for at, caller in enumerate(callers) if caller.name == "_bootstrap"]
    return callers[max(starts, default=0) :]


@contained
def note_uncaught(error: BaseException, sessions: Sequence[Session]) -> None:
    """Mark an error as a failure of these recordings. It gets a row unless an engine has seen it."""
    if _propagating.last_written != _identity(error):
        note_error(error)
        note_outcome(swallowed=False)
    for session in sessions:
        session.note_uncaught(_propagating.last_number)


def note_outcome(*, swallowed: bool) -> None:
    row, _propagating.row, _propagating.identity = _propagating.row, None, ()
    if row is not None:
        row.fill(struct.pack("<d", swallowed))
