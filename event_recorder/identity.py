"""Names and numbers for the user's objects, kept without touching those objects or keeping them alive."""

import functools
import itertools
import types
import weakref
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    """A weak mapping that calls neither `__hash__` nor `__eq__` of its keys."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def put(self, key: object, value: T) -> T:
        number, entries = id(key), self._entries
        entries[number] = (weakref.ref(key, lambda _: entries.pop(number, None)), value)
        return value

    def items(self) -> list[tuple[Any, T]]:
        return [(key, value) for ref, value in list(self._entries.values()) if (key := ref()) is not None]


class Numbering:
    """Numbers objects from 1, in order of first sight."""

    def __init__(self) -> None:
        self._numbers: ByIdentity[dict[Hashable, int]] = ByIdentity()
        self._count = itertools.count(1)

    def find(self, thing: object) -> int | None:
        owner, part = _split(thing)
        return (self._numbers.get(owner) or {}).get(part)

    def __call__(self, thing: object) -> int:
        owner, part = _split(thing)
        parts = self._numbers.get(owner)
        if parts is None:
            parts = self._numbers.put(owner, {}) if _weakly_referable(owner) else {}
        if part not in parts:
            parts[part] = next(self._count)
        return parts[part]


def _weakly_referable(thing: object) -> bool:
    return type(thing).__weakrefoffset__ != 0


def _split(thing: object) -> tuple[object, Hashable]:
    """`obj.method` is a new object at every mention, so it is known by its two halves."""
    if type(thing) is types.MethodType and _weakly_referable(thing.__self__):
        return thing.__self__, id(thing.__func__)
    return thing, None


engine_ids, handler_ids, model_ids, optimizer_ids, scheduler_ids = (Numbering() for _ in range(5))


def callable_name(function: object) -> str:
    """A function's qualified name without `<locals>` scopes, `Class.method`, or a callable object's class."""
    while isinstance(function, functools.partial):
        function = function.func
    if type(function) is types.MethodType:
        owner = function.__self__
        name = getattr(function.__func__, "__name__", "__call__")
        return f"{owner.__name__ if isinstance(owner, type) else type(owner).__name__}.{name}"
    if isinstance(function, types.FunctionType | types.BuiltinFunctionType | type):
        return function.__qualname__.rpartition("<locals>.")[2]
    return type(function).__name__
