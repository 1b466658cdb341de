"""Short tracebacks: each stretch of Ignite's and this package's frames is shown as one line.

The short form is a real traceback, which stands in for the full one only while it is being printed. So whoever prints
(Python, IPython, pytest, another hook) does so in their own manner, and debuggers still get every frame.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from types import FrameType, TracebackType
from typing import Any, cast

from ignite.engine import Engine

from event_recorder.identity import is_a
from event_recorder.introspect.python.frames import is_machinery, is_ours, is_users
from event_recorder.probes.engines import name_of
from event_recorder.runtime.patching import Patches
from event_recorder.schema import event_name
from event_recorder.text import plural, printable

_HOW = "to see all: IGNITE_DEV_DEBUG_STACKTRACE=1 or event_recorder.set_stacktrace(True)"


class _State:
    #: What the user has asked for: True for full tracebacks, False for short ones.
    full: bool | None = None
    recording = False
    hooks: Patches | None = None


def are_short() -> bool:
    return _State.recording if _State.full is None else not _State.full


def set_stacktrace(full: bool | None) -> None:
    """Show every frame (True), or hide Ignite's even when not recording (False). None: hide them while recording."""
    _State.full = full
    _update_hooks()


def set_recording(recording: bool) -> None:
    _State.recording = recording
    _update_hooks()


def _update_hooks() -> None:
    if are_short() and _State.hooks is None:
        hooks = _State.hooks = Patches()
        hooks.hook(sys, "excepthook", _excepthook)
        hooks.hook(threading, "excepthook", _thread_excepthook)
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if shell is not None:
            hooks.hook(shell, "showtraceback", _showtraceback)
    elif not are_short() and _State.hooks is not None:
        _State.hooks.undo()
        _State.hooks = None


def _excepthook(
    original: Callable[..., Any], kind: type, error: BaseException, traceback: TracebackType | None
) -> None:
    with shortened(error):
        original(kind, error, error.__traceback__ or traceback)


def _thread_excepthook(original: Callable[..., Any], args: Any) -> None:
    with shortened(args.exc_value):
        original(threading.ExceptHookArgs([args.exc_type, args.exc_value, args.exc_value.__traceback__, args.thread]))


def _showtraceback(original: Any, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
    shell = original.__self__
    kind, error, full = exc_tuple or sys.exc_info()
    if error is None or isinstance(error, SyntaxError):
        original(exc_tuple, *args, **kwargs)
        return
    debugs, shell.call_pdb = shell.call_pdb, False
    try:
        with shortened(error):
            original((kind, error, error.__traceback__), *args, **kwargs)
    finally:
        shell.call_pdb = debugs
        sys.last_traceback = shell.InteractiveTB.tb = full  # for %debug
    if debugs:
        shell.debugger(force=True)


@contextmanager
def shortened(error: BaseException) -> Iterator[None]:
    """For the length of the block, give short tracebacks to an exception, its causes and its group's members."""
    originals = [(each, each.__traceback__) for each in _related(error)] if are_short() else []
    try:
        for each, traceback in originals:
            with suppress(Exception):  # the full one is better than none
                each.__traceback__ = _shorten(traceback)
        yield
    finally:
        for each, traceback in originals:
            each.__traceback__ = traceback


def _related(error: BaseException) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    pending: list[Any] = [error]
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and found.get(id(each)) is None:
            found[id(each)] = each
            is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(each).__mro__)
            pending += [each.__cause__, each.__context__, *(getattr(each, "exceptions", ()) if is_group else ())]
    return list(found.values())


def _shorten(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    users = [entry.tb_frame for entry in reversed(entries) if is_users(entry.tb_frame.f_code.co_filename)]
    kept: list[TracebackType] = []
    for hidden, group in groupby(entries[:-1], lambda entry: is_machinery(entry.tb_frame.f_code.co_filename)):
        stretch = list(group)
        if not hidden:
            kept += stretch
        elif not all(is_ours(entry.tb_frame.f_code.co_filename) for entry in stretch):
            kept.append(_stand_in([entry.tb_frame for entry in stretch], users))
    short = None
    for entry in reversed(kept + entries[-1:]):  # the frame that raised stays, whoever's it is
        short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return short


def _stand_in(frames: list[FrameType], users: list[FrameType]) -> TracebackType:
    """A frame whose file name is the message."""
    message = f"<{_whereabouts(frames, users)}{plural(len(frames), 'frame')} hidden; {_HOW}>"
    code = compile("raise Exception", printable(message), "exec").replace(co_name="ignite")
    try:
        exec(code, {})
    except Exception as error:
        here: Any = error.__traceback__
    return cast(TracebackType, here.tb_next)


def _whereabouts(frames: list[FrameType], users: list[FrameType]) -> str:
    engine, event = None, None
    for frame in frames:
        first = frame.f_locals.get("self", frame.f_locals.get("engine"))
        if is_a(first, Engine):
            if first is not engine:
                event = None
            engine = first
            if frame.f_code.co_name in ("_fire_event", "fire_event"):  # Ignite's, and its replacement
                event = event_name(frame.f_locals["event_name"])
    if engine is None:
        return ""
    last = engine.last_event_name
    moment = event or (f"after {event_name(last)}" if last is not None else "before STARTED")
    return (
        f"{name_of(engine, frames=users)}, {moment}, epoch {engine.state.epoch}, iteration {engine.state.iteration}: "
    )
