"""Reading an object's fields without running its properties, `__getattr__` or `__getattribute__`."""

import types
import weakref
from functools import partial
from typing import Any

from event_recorder.interrupts import tolerating

ABSENT: Any = object()
_BUILT_IN_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)
#: Those whose instances have a built-in `__dict__`, by id. Every step asks about the same few.
_ordinary_classes: dict[int, weakref.ref[type]] = {}


def class_attribute(kind: type, name: str) -> Any:
    """What the class or its bases define under this name, unbound; else `ABSENT`."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def attributes(thing: object) -> dict[str, Any]:
    """An object's `__dict__`. It is empty for a class, and for a proxy that has made it a property."""
    kind = type(thing)
    if id(kind) not in _ordinary_classes:
        if type(class_attribute(kind, "__dict__")) not in _BUILT_IN_SLOTS or issubclass(kind, type):
            return {}
        _ordinary_classes[id(kind)] = weakref.ref(kind, partial(_ordinary_classes.pop, id(kind)))
    found = object.__getattribute__(thing, "__dict__")
    return found if type(found) is dict else {}


def field(thing: object, name: str) -> Any:
    """The value in an object's `__dict__` or slot, or its class's plain value; else `ABSENT`."""
    defined = class_attribute(type(thing), name)
    if type(defined) is types.MemberDescriptorType:
        with tolerating(AttributeError):  # the slot is empty
            return defined.__get__(thing)
        return ABSENT
    own = attributes(thing)
    if name in own and class_attribute(type(defined), "__set__") is ABSENT:
        return own[name]
    return defined if class_attribute(type(defined), "__get__") is ABSENT else ABSENT


def closure_of(function: object) -> dict[str, Any]:
    found = {}
    if type(function) is types.FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with tolerating(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
    return found


def subclasses(base: type) -> set[type]:
    return {base}.union(*map(subclasses, type.__subclasses__(base)))
