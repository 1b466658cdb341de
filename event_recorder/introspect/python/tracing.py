"""Following the Python calls of one thread, with nothing attached to the user's objects.

torch's own means (function modes, dispatch modes, global hooks) change results or recompile. The interpreter's trace
hook does neither. If a debugger or coverage tool holds it, the profile hook serves, which reports no lines.
"""

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType, MethodType
from typing import Any, Protocol

from event_recorder.introspect.torch.compiler import never_compile

#: Each Python call costs the hook a fraction of a microsecond, and each followed line a few.
MAX_EVENTS = 300_000
_COMPILED_CALLS = os.path.join("torch", "_dynamo", "eval_frame.py")
_COMPILER = os.path.join("torch", "_dynamo", "convert_frame.py")

COMPILED = "those inside a compiled function cannot be seen"
HOOKS_TAKEN = "a debugger and a profiler hold both of Python's hooks"
TOO_LONG = f"the step makes more than {MAX_EVENTS:,} Python calls"


class Listener(Protocol):
    """Its methods are called from inside the hook, so they must not raise."""

    def entered(self, frame: FrameType) -> None: ...

    def at_line(self, frame: FrameType) -> None:
        """A line is about to run."""

    def returned(self, frame: FrameType, result: object) -> None:
        """`result` is None if it raised."""


class Tracer:
    """Tells a listener of the calls of some functions, and of the lines of others."""

    def __init__(self, listener: Listener, functions: frozenset[int], has_lines: Callable[[CodeType], bool]) -> None:
        """`functions` holds the ids of code objects."""
        self._listener: Listener | None = listener
        self._functions, self._has_lines = functions, has_lines
        self._events = 0
        #: Most calls are of the same few functions of torch's. By id, since hashing a code object is slow.
        self._ignored: dict[int, CodeType] = {}
        self._compiled_call: FrameType | None = None
        #: Why some of the calls went unseen.
        self.gaps: set[str] = set()
        self.reports_lines = False

    def resume(self) -> None:
        if self._listener is None:
            return
        stop_tracing()
        self.reports_lines = sys.gettrace() is None
        if self.reports_lines:
            sys.settrace(self._on_event)
        elif sys.getprofile() is None:
            sys.setprofile(self._on_event)
        else:
            self.gaps.add(HOOKS_TAKEN)

    def pause(self) -> None:
        """A hook that someone else has set meanwhile, as `breakpoint()` does, stays."""
        if _owner(sys.gettrace()) is self:
            sys.settrace(None)
        if _owner(sys.getprofile()) is self:
            sys.setprofile(None)

    def stop(self) -> None:
        self._listener = self._compiled_call = None
        self.pause()

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        """While a compiled function runs, this calls no other Python function: the compiler would take that up."""
        code, listener = frame.f_code, self._listener
        if listener is None:
            return None
        if self._compiled_call is not None:
            if frame is self._compiled_call and event == "return":
                self._compiled_call = None
            elif code.co_filename.endswith(_COMPILER):  # compiling takes twice as long under a hook
                self._listener = self._compiled_call = None
                (sys.settrace if self.reports_lines else sys.setprofile)(None)
            return None
        self._events += 1
        if self._events > MAX_EVENTS:
            self.gaps.add(TOO_LONG)
            self.stop()
            return None
        if id(code) in self._ignored:
            return None
        may_compile = code.co_filename.endswith(_COMPILED_CALLS)
        if may_compile and event == "call" and _turns_compiler_on(frame):
            return self._enter_compiled(frame)
        is_function = id(code) in self._functions
        if not is_function and not self._has_lines(code):
            if not may_compile:
                self._ignored[id(code)] = code
            return None
        if event == "call":
            if is_function and self.reports_lines:
                frame.f_trace_lines = False
            listener.entered(frame)
        elif event == "return":
            listener.returned(frame, argument)
        elif not is_function and event != "exception":
            listener.at_line(frame)
        return self._on_event

    def _enter_compiled(self, frame: FrameType) -> Any:
        self.gaps.add(COMPILED)
        never_compile(Tracer._on_event.__code__)
        self._compiled_call = frame
        if self.reports_lines:
            frame.f_trace_lines = False
        return self._on_event


def stop_tracing() -> None:
    """End whichever `Tracer` follows this thread."""
    for hook in (sys.gettrace(), sys.getprofile()):
        if (tracer := _owner(hook)) is not None:
            tracer.stop()


def _owner(hook: object) -> Tracer | None:
    return hook.__self__ if type(hook) is MethodType and type(hook.__self__) is Tracer else None


def _turns_compiler_on(frame: FrameType) -> bool:
    """The wrapper that `torch.compile` returns has a backend. That of `torch.compiler.disable` has none."""
    code = frame.f_code
    is_wrapper = "callback" in code.co_freevars and any("set_eval_frame" in name for name in code.co_names)
    return is_wrapper and frame.f_locals["callback"] is not None
