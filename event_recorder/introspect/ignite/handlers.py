"""Seeing through Ignite's entries in an engine's handler lists."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ignite.engine.engine import Engine

from event_recorder.identity import callable_name, is_a
from event_recorder.introspect.python.frames import location_text
from event_recorder.introspect.python.objects import attributes, class_attribute, closure_of
from event_recorder.schema import Row

#: The function, its arguments and its keywords.
Entry = tuple[Any, tuple[Any, ...], dict[str, Any]]

_FILTER_WRAPPER = Engine._handler_wrapper(None, print, None, print).__code__  # type: ignore[arg-type]
_ENGINE_IS_WEAK = "weakref" in inspect.unwrap(Engine._fire_event).__code__.co_names  # from Ignite 0.5.3


class Filtered(NamedTuple):
    handler: Any
    event: Any
    accepts: Callable[[Any, int], bool]
    engine: Any


def as_filtered(function: Any) -> Filtered | None:
    if type(function) is not types.FunctionType or function.__code__ is not _FILTER_WRAPPER:
        return None
    cells = closure_of(function)
    return Filtered(cells["handler"], cells["event_name"], cells["event_filter"], cells["self"])


def unprofiled(function: Any) -> Any:
    """What was attached, where Ignite's `HandlersTimeProfiler` has put a wrapper in its place."""
    return attributes(function).get("_profiler_original", function)


def split_filter(function: Any) -> Filtered | None:
    """As `as_filtered`. A profiler's wrapper is still called whatever the filter says, and is given its answer."""
    inner = unprofiled(function)
    filtered = as_filtered(inner)
    if filtered is None or inner is function:
        return filtered
    cell = inner.__closure__[inner.__code__.co_freevars.index("event_filter")]

    def answered(answer: bool, /, *args: Any, **kwargs: Any) -> None:
        cell.cell_contents = lambda *_: answer
        try:
            function(*args, **kwargs)
        finally:
            cell.cell_contents = filtered.accepts

    def accepts(engine: Any, counter: int) -> bool:
        if not (answer := filtered.accepts(engine, counter)):
            answered(False)
        return answer

    return filtered._replace(handler=functools.partial(answered, True), accepts=accepts)


def users_handler(function: Any) -> Any:
    function = unprofiled(function)
    filtered = as_filtered(function)
    return function if filtered is None else filtered.handler


def step_function(engine: Engine) -> Any:
    """The process function. A subclass may have made it a method."""
    if "_process_function" in attributes(engine):
        return attributes(engine)["_process_function"]
    defined = class_attribute(type(engine), "_process_function")
    return types.MethodType(defined, engine) if type(defined) is types.FunctionType else defined


def split_arguments(engine: Any, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments that Ignite puts before an event's own, and those that it puts after them."""
    if not _ENGINE_IS_WEAK:
        return (args[:1], args[1:]) if args and args[0] is engine else ((), args)
    if not args or not is_a(args[0], weakref.ref):
        return (), args
    target = args[0]()
    if target is None:
        raise RuntimeError("Engine reference not resolved. Cannot execute event handler.")
    return (target,), args[1:]


def filter_of(function: Any) -> Row:
    """The columns of `registrations` that describe a handler's filter, if it has one."""
    filtered = as_filtered(unprofiled(function))
    if filtered is None:
        return {}
    accepts = filtered.accepts
    if type(accepts) is not types.FunctionType or not accepts.__qualname__.startswith("CallableEventWithFilter."):
        return {"filter": callable_name(accepts), "filter_kind": "custom"}
    terms = {name.rstrip("_"): value for name, value in closure_of(accepts).items()}
    if type(terms.get("once")) in (list, tuple) and len(terms["once"]) == 1:
        terms["once"] = terms["once"][0]
    given = [name for name in ("every", "once", "after", "before") if terms.get(name) not in (None, 0, float("inf"))]
    text = ", ".join(f"{name}={terms[name]}" for name in given)
    kind = given[0] if given else "after"
    period = terms[kind] if kind != "before" and type(terms[kind]) is int else None
    return {"filter": text, "filter_kind": kind, "filter_period": period}


def definition(function: Any) -> str | None:
    """Where a callable's code begins."""
    while is_a(function, functools.partial):
        function = function.func
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is not types.FunctionType:
        function = class_attribute(type(function), "__call__")
    function = attributes(function).get("__wrapped__", function)
    if type(function) is not types.FunctionType:
        return None
    return location_text(function.__code__.co_filename, function.__code__.co_firstlineno)


def does_the_same(a: Any, b: Any, depth: int = 4) -> bool:
    """Whether two callables, or their arguments, are interchangeable: the same code over the same objects."""
    if a is b:
        return True
    if type(a) is not type(b) or not depth:
        return False
    if type(a) in (str, int, float, bool, types.CodeType):  # a notebook's cell is compiled anew for each run
        return bool(a == b)
    parts = [_parts(a), _parts(b)]
    if parts[0] is None or parts[1] is None or len(parts[0]) != len(parts[1]):
        return False
    return all(does_the_same(x, y, depth - 1) for x, y in zip(parts[0], parts[1], strict=True))


def _parts(value: Any) -> list[Any] | None:
    if type(value) is types.FunctionType:
        return [
            value.__code__,
            id(value.__globals__),
            value.__defaults__,
            value.__kwdefaults__,
            *closure_of(value).values(),
        ]
    if type(value) is types.MethodType:
        return [value.__func__, id(value.__self__)]
    if type(value) is functools.partial:
        return [value.func, value.args, value.keywords]
    if type(value) is tuple:
        return list(value)
    # An empty dict of keywords is like any other; an empty list is somebody's place for results.
    return [*value, *value.values()] if type(value) is dict else None
