"""Names and numbers for the user's objects, kept without touching those objects or keeping them alive."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeGuard, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    """As `isinstance`, which would ask the object for its `__class__` and so run the code of a lazy proxy."""
    return issubclass(type(value), kind)


def is_one_of(value: object, *kinds: type) -> bool:
    return issubclass(type(value), kinds)


# The callbacks of these two classes are builtins: an interruption that lands in a Python callback would be lost.


class WeakValues(Generic[K, T]):
    """A mapping that forgets a value when nothing else holds it."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[T]] = {}

    def get(self, key: K) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def put(self, key: K, value: T) -> None:
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def values(self) -> list[T]:
        return [value for reference in list(self._references.values()) if (value := reference()) is not None]


class ByIdentity(Generic[T]):
    """A mapping with weak keys, which calls neither their `__hash__` nor their `__eq__`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def put(self, key: object, value: T) -> T:
        self._entries[id(key)] = (weakref.ref(key, functools.partial(self._entries.pop, id(key))), value)
        return value

    def setdefault(self, key: object, make: Callable[[], T]) -> T:
        value = self.get(key)
        return self.put(key, make()) if value is None else value

    def clear(self) -> None:
        self._entries.clear()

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
        return self.of_part(*_split(thing))

    def of_part(self, owner: object, part: Hashable) -> int:
        parts = self._numbers.setdefault(owner, dict) if _weakly_referable(owner) else {}
        if part not in parts:
            parts[part] = next(self._count)
        return parts[part]

    def assign(self, thing: object, owner: object) -> None:
        """Count a thing among an object's own, as its methods are."""
        if _weakly_referable(owner):
            self._numbers.setdefault(owner, dict)["assigned", self(thing)] = self(thing)

    def belonging_to(self, owner: object) -> set[int]:
        """The numbers of an object, of its methods, and of what was assigned to it."""
        return set((self._numbers.get(owner) or {}).values())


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
    while is_a(function, functools.partial):
        function = function.func
    if type(function) is types.MethodType:
        owner = function.__self__
        name = function.__func__.__name__ if type(function.__func__) is types.FunctionType else "__call__"
        return f"{owner.__name__ if is_a(owner, type) else type(owner).__name__}.{name}"
    if is_a(function, types.FunctionType) or is_a(function, types.BuiltinFunctionType) or is_a(function, type):
        return function.__qualname__.rpartition("<locals>.")[2]
    return type(function).__name__
