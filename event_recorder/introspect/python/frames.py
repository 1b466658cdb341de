"""Finding the user's code, and the user's names for things, on the stack."""

import dis
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType, ModuleType
from typing import Any

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.objects import attributes

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
#: The file name of patches. `warnings` passes over frames that mention importlib's bootstrap, and offers no other way.
#: The brackets tell coverage tools that there is no such file.
PATCH_FILE = "<event_recorder patch, which warnings skip like importlib._bootstrap>"
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_GENERIC = frozenset({"self", "cls", "engine", "e"})
_MOST_MEMBERS = 64


def in_package(filename: str, name: str) -> bool:
    paths = getattr(sys.modules.get(name), "__path__", ())
    return any(filename.startswith(path + os.sep) for path in paths)


def is_ours(filename: str) -> bool:
    return filename.startswith((PACKAGE, PATCH_FILE))


def is_machinery(filename: str) -> bool:
    """Whether a file is Ignite's or this package's."""
    return is_ours(filename) or in_package(filename, "ignite")


@lru_cache(maxsize=1024)
def is_users(filename: str) -> bool:
    library = filename.startswith((_STANDARD_LIBRARY, "<frozen ")) or any(part in filename for part in _INSTALLED)
    return not (library or is_machinery(filename) or in_package(filename, "torch"))


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames(frame: FrameType | None = None) -> list[FrameType]:
    """The user's frames, innermost first. A program that is itself installed counts as the user's."""
    frames = list(stack_from(frame or sys._getframe(1)))
    users = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    return users or [frame for frame in frames if not is_machinery(frame.f_code.co_filename)]


def user_location(frame: FrameType | None = None) -> str | None:
    """The innermost line of the user's code that led to this frame. Each step asks, so the walk ends at the first."""
    user = frame or sys._getframe(1)
    while user.f_back is not None and not is_users(user.f_code.co_filename):
        user = user.f_back
    if is_users(user.f_code.co_filename):
        return line_of(user)
    return next(map(line_of, user_frames(frame)), None)


def line_of(frame: FrameType) -> str:
    return location_text(frame.f_code.co_filename, frame.f_lineno)


def location_text(filename: str, line: int) -> str:
    """`file:line`; in a notebook, whose files have made-up names, `Cell In[3]:line` as in its tracebacks."""
    cell = _notebook_cells().get(filename)
    return f"{filename}:{line}" if cell is None else f"Cell In[{cell}]:{line}"


def file_and_line(location: str) -> tuple[str, int]:
    """The reverse of `location_text`."""
    name, _, line = location.rpartition(":")
    files = (filename for filename, cell in _notebook_cells().items() if name == f"Cell In[{cell}]")
    return next(files, name), int(line) if line.isdigit() else 0


def _notebook_cells() -> dict[str, int]:
    """Their numbers by file name."""
    shell = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    if shell is None:
        return {}
    cells: dict[str, int] = attributes(attributes(shell._instance).get("compile")).get("_filename_map", {})
    return cells


def variable_name(thing: object, frames: Iterable[FrameType]) -> str | None:
    """What the user calls `thing`: a variable or attribute, rather than a parameter that it was passed as."""
    found = []
    for frame in frames:
        code = frame.f_code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in variables_of(frame):
            if value is thing and name.lstrip("_0123456789") and not (name in parameters and name in _GENERIC):
                found.append((name in _GENERIC, name in parameters, False, name))
            elif not issubclass(type(value), ModuleType | type):
                held = (key for key, attribute in list(attributes(value).items()) if attribute is thing)
                found += [(key in _GENERIC, False, True, key) for key in held if type(key) is str]
    return min(found, key=lambda candidate: candidate[:3])[3] if found else None


def holder_name(thing: object) -> str | None:
    """The first variable, attribute or key that holds `thing`, in the outermost frame that has one.

    Later and inner ones are as a rule the variables of loops and helpers, which hold other things in turn.
    """
    for frame in reversed(user_frames()):
        for name, value in variables_of(frame):
            if name.startswith(("_", ".")):
                continue
            if value is thing:
                return name
            for key, item in _members(value):
                if item is thing:
                    return key if type(key) is str else f"{name}[{key}]"
    return None


def key_of(thing: object) -> str | None:
    """The key under which one of the user's dicts holds `thing`."""
    dicts = (value for name, value in user_variables() if is_a(value, dict) and not name.startswith("_"))
    keys = (key for one in dicts for key, item in _members(one) if item is thing)
    return next((key for key in keys if type(key) is str), None)


def user_variables() -> list[tuple[str, Any]]:
    return [variable for frame in user_frames() for variable in variables_of(frame)]


def _members(value: Any) -> list[tuple[object, object]]:
    """The first items of a dict, list or tuple, or an object's attributes."""
    if type(value) is list or type(value) is tuple:
        return list(enumerate(value[:_MOST_MEMBERS]))
    if is_one_of(value, ModuleType, type) or type(value).__module__.startswith("ignite."):
        return []
    items = dict.items(value) if is_a(value, dict) else attributes(value).items()
    return [(key, item) for key, item in list(islice(items, _MOST_MEMBERS)) if type(key) in (str, int)]


def variables_of(frame: FrameType) -> Iterator[tuple[str, Any]]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or sys.version_info >= (3, 13):
        yield from list(frame.f_locals.items())
    elif frame.f_trace is None and not _calls_locals(code):
        # Before 3.13 this is a snapshot that stays on the frame and would keep its objects alive. Code that
        # calls `locals()`, and a debugger, share that snapshot, so their frames are left alone.
        snapshot = frame.f_locals
        variables = list(snapshot.items())
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
        yield from variables
    yield from list(frame.f_globals.items())


def _calls_locals(code: CodeType) -> bool:
    """Whether it calls `locals()` or a bare `vars()`."""
    if {"locals", "vars"}.isdisjoint(code.co_names):
        return False
    return any(
        load.opname == "LOAD_GLOBAL" and load.argval in ("locals", "vars") and "CALL" in then.opname
        for load, then in pairwise(dis.get_instructions(code))
    )
