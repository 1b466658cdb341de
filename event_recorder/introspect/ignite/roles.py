"""What a handler is for, judged by the classes and methods of Ignite and torch that it uses, not by its own name."""

import functools
import sys
import types
from collections.abc import Iterator

from ignite.engine.engine import Engine

from event_recorder.identity import is_a
from event_recorder.introspect.python.frames import is_machinery, is_users, stack_from
from event_recorder.introspect.python.objects import class_attribute, closure_of

_BY_CLASS = {
    "Checkpoint": "save",
    "EarlyStopping": "stop",
    "BaseParamScheduler": "schedule",
    "LRScheduler": "schedule",
    "ReduceLROnPlateau": "schedule",
}
_BY_METHOD = {"save": "save", "state_dict": "save", "terminate": "stop", "run": "run"}
_MOST_NAMES = 64


def roles_of(handler: object) -> str | None:
    """Those of `run`, `save`, `schedule` and `stop` that apply, joined by spaces."""
    return " ".join(sorted(set(_roles(handler, depth=2)))) or None


def _roles(thing: object, depth: int) -> Iterator[str]:
    if is_a(thing, functools.partial):
        thing = thing.func
    if type(thing) is types.MethodType:
        yield from _roles_of_class(thing.__self__)
        thing = thing.__func__
    yield from _roles_of_class(thing)
    function = thing if type(thing) is types.FunctionType else class_attribute(type(thing), "__call__")
    if depth and type(function) is types.FunctionType and is_users(function.__code__.co_filename):
        yield from (_BY_METHOD[name] for name in function.__code__.co_names if name in _BY_METHOD)
        used = [function.__globals__.get(name) for name in function.__code__.co_names[:_MOST_NAMES]]
        for value in [*used, *closure_of(function).values()]:
            yield from _roles(value, depth - 1)


def _roles_of_class(thing: object) -> Iterator[str]:
    for kind in type(thing).__mro__:
        if kind.__name__ in _BY_CLASS and kind.__module__.startswith(("ignite.", "torch.")):
            yield _BY_CLASS[kind.__name__]


def is_attached_by_framework(engine: Engine) -> bool:
    """Whether the code that is attaching a handler is a library's, or that of a class which the engine's extends."""
    callers = (frame.f_code for frame in stack_from(sys._getframe(1)))
    code = next((code for code in callers if not is_machinery(code.co_filename)), None)
    if code is None:
        return False
    if not is_users(code.co_filename):
        return True
    methods = (vars(base).get(code.co_name) for base in type(engine).__mro__[1:])
    return any(type(method) is types.FunctionType and method.__code__ is code for method in methods)
