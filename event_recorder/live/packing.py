"""Copies of a batch or an output that `torch.load(weights_only=True)` opens, and the way back to their own types."""

import enum
from collections import OrderedDict
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.objects import ABSENT, attributes, field
from event_recorder.introspect.python.values import children
from event_recorder.introspect.torch.tensors import is_tensor, plain, unobserved

_MAX_DEPTH = 16
_ATOMS = (bool, int, float, str, type(None), torch.Size, torch.dtype)

#: What is not one of `_ATOMS` becomes a dict with its `form`, its `type`'s name, its `content` and its own `fields`.
Packed = Any
#: Classes by name.
Types = dict[str, type]


@unobserved
def pack(value: object, types: Types | None = None) -> Packed:
    """A copy in main memory. The classes that were met are added to `types`."""
    return _pack(value, {} if types is None else types, ())


def copy_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """None if it has no values to read."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is not torch.strided
    values = tensor.detach() if is_ordinary else plain(tensor)
    return None if values is None else values.to("cpu", copy=True)


def _pack(value: Any, types: Types, ancestors: tuple[int, ...]) -> Packed:
    kind = type(value)
    if kind in _ATOMS:
        return value
    name = f"{kind.__module__}.{kind.__qualname__}"
    types[name] = kind
    if id(value) in ancestors or len(ancestors) == _MAX_DEPTH or callable(value):
        return {"form": "unknown", "type": name, "content": None, "fields": {}}

    def inner(item: object) -> Packed:
        return _pack(item, types, (*ancestors, id(value)))

    form, content = _content_of(value, inner)
    own = {} if form in ("enum", "text", "unknown") else attributes(value) or _slots_of(value)
    return {"form": form, "type": name, "content": content, "fields": {key: inner(item) for key, item in own.items()}}


def _content_of(value: Any, inner: Any) -> tuple[str, Any]:
    if is_tensor(value):
        return "tensor", (copy_of(value), str(value.device), value.requires_grad)
    if is_one_of(value, np.ndarray, np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" and hasattr(torch, array.dtype.name):
            return "array", torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="K", copy=True))
        widest = {"f": float, "c": complex}.get(array.dtype.kind, array.dtype)  # Python has no long double either
        return "objects", inner(array.astype(widest).tolist())
    if is_a(value, enum.Enum):
        return "enum", inner(field(value, "_value_"))
    if is_a(value, dict):
        return "dict", [(inner(key), inner(item)) for key, item in dict.items(value)]
    if is_a(value, list):
        return "list", [inner(item) for item in list.__iter__(value)]
    if is_a(value, tuple):
        return "tuple", [inner(item) for item in tuple.__iter__(value)]
    if is_one_of(value, str, PurePath):
        return "text", str.__str__(value) if is_a(value, str) else PurePath.__str__(value)
    if type(value) is torch.device:  # older torch refuses to load one
        return "text", str(value)
    if type(value) is bytes:
        return "bytes", value.decode("latin-1")
    return ("object" if children(value) is not None else "unknown"), None


def _slots_of(value: object) -> dict[str, object]:
    declared = field(value, "__slots__") if field(value, "__dataclass_fields__") is not ABSENT else ()
    return {name: field(value, name) for name in (declared if type(declared) is tuple else ())}


def as_plain(packed: Packed) -> Any:
    """The value as tensors, numbers, strings, lists, tuples and dicts."""
    if type(packed) is not dict:
        return packed
    form, content = packed["form"], packed["content"]
    match form:
        case "tensor":
            return content[0]
        case "array":
            return content if packed["type"].endswith("ndarray") else content.item()
        case "objects" | "enum":
            return as_plain(content)
        case "dict":
            return {as_plain(key): as_plain(item) for key, item in content}
        case "list" | "tuple":
            return (list if form == "list" else tuple)(map(as_plain, content))
        case "object":
            fields = {key: as_plain(item) for key, item in packed["fields"].items()}
            return fields["data"] if type(fields.get("data")) is dict else fields  # a `UserDict`
    return content if form == "text" else f"<{packed['type'].rpartition('.')[2]}>"


def unpack(packed: Packed, types: Types) -> Any:
    """The value in its own types. Only classes in `types` are used, so a file cannot name one that does harm.

    No constructor runs. Where a class is missing, a builtin one stands in.
    """
    if type(packed) is not dict:
        return packed
    kind: Any = types.get(packed["type"])
    value = _rebuilt(packed["form"], packed["content"], kind, types)
    if kind is not None or packed["form"] == "object":
        for key, item in packed["fields"].items() if value is not None else ():
            object.__setattr__(value, key, unpack(item, types))
    return value


def _rebuilt(form: str, content: Any, kind: Any, types: Types) -> Any:
    match form:
        case "tensor":
            values, device, requires_grad = content
            values = values.to(device, copy=True)
            return (values.as_subclass(kind) if kind else values).requires_grad_(requires_grad)
        case "array" | "objects":
            array = content.numpy().copy("K") if form == "array" else np.array(unpack(content, types))
            return array[()] if kind is not None and issubclass(kind, np.generic) else array
        case "enum":
            return kind(unpack(content, types)) if kind else unpack(content, types)
        case "dict":
            base: Any = OrderedDict if kind and issubclass(kind, OrderedDict) else dict
            mapping = base.__new__(kind or dict)
            for key, item in content:
                base.__setitem__(mapping, unpack(key, types), unpack(item, types))
            return mapping
        case "list":
            items = list.__new__(kind or list)
            list.extend(items, [unpack(item, types) for item in content])
            return items
        case "tuple":
            return tuple.__new__(kind or tuple, [unpack(item, types) for item in content])
        case "text":
            return kind(content) if kind and issubclass(kind, PurePath | torch.device) else content
        case "bytes":
            return content.encode("latin-1")
        case "object":
            return SimpleNamespace() if kind in (None, SimpleNamespace) else object.__new__(kind)
    return None
