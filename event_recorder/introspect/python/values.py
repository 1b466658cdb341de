"""Looking into the user's batches, outputs and state, to a bounded depth and size."""

import enum
import json
import math
import reprlib
from collections import UserDict
from collections.abc import Iterable, Sequence
from itertools import chain, cycle, islice, repeat
from operator import is_
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from event_recorder.identity import is_a, is_one_of
from event_recorder.interrupts import raise_if_interruption
from event_recorder.introspect.python.objects import ABSENT, attributes, class_attribute, field
from event_recorder.introspect.torch.tensors import (
    dtype_name,
    host_number,
    is_array,
    is_tensor,
    shape_of,
    unobserved,
)
from event_recorder.masking import MASK, announces_secret, is_secret, mask_text
from event_recorder.text import shorten

MAX_DEPTH = 6
MAX_LEAVES = 64
MAX_RECORDS = 4096
MAX_TEXT = 200
MAX_JSON = 10_000
#: A step may return this many losses in a list or tuple, and each is then a leaf of its own.
_MOST_LOSSES = 8
#: So few may be the parts of a batch, such as one pair for each task, and keep a path each.
_FEW_RECORDS = 8
_SHOWN_ITEMS = 8
_SAMPLE_FILES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".nii", ".gz", ".wav", ".flac", ".mp3"),
    *(".mp4", ".avi", ".txt", ".csv", ".json", ".pdf", ".pt", ".pth", ".npy", ".npz", ".pkl", ".h5"),
)
_INDICES = tuple(map(str, range(MAX_LEAVES + 1)))


def children(value: Any, limit: int = MAX_LEAVES) -> list[tuple[str, Any]] | None:
    """The first items of a container, or None if `value` is not one. Iterators are not containers."""
    kind = type(value)
    if (kind is list or kind is tuple) and limit <= len(_INDICES):
        return list(zip(_INDICES[:limit], value, strict=False))
    items: Iterable[tuple[object, object]]
    if issubclass(kind, dict):
        items = enumerate(dict.values(value)) if _is_keyed_by_file(value) else dict.items(value)
    elif issubclass(kind, tuple):
        names = field_names(value)
        items = zip(names, tuple.__iter__(value), strict=False) if names else enumerate(tuple.__iter__(value))
    elif issubclass(kind, list):
        items = enumerate(list.__iter__(value))
    elif is_array(value):
        return None
    elif UserDict in kind.__mro__ and is_a(data := field(value, "data"), dict):
        items = dict.items(data)
    elif (declared := class_attribute(kind, "__dataclass_fields__")) is not ABSENT:
        names = [name for name, each in declared.items() if each._field_type.name == "_FIELD"]
        items = [(name, item) for name in names if (item := field(value, name)) is not ABSENT]
    elif kind is SimpleNamespace or (not callable(value) and any(map(_holds_array, attributes(value).values()))):
        items = attributes(value).items()
    else:
        return None
    return [(key_text(key), item) for key, item in islice(items, limit)]


def _is_keyed_by_file(mapping: dict[object, object]) -> bool:
    """As predictions may be. A sample's file may be named after a person."""
    keys = islice(dict.keys(mapping), _FEW_RECORDS)
    return all(type(key) is str and key.lower().endswith(_SAMPLE_FILES) for key in keys)


def _holds_array(value: Any) -> bool:
    """Whether it is an array, or a container that begins with one."""
    if type(value) is dict:
        return any(map(is_array, islice(value.values(), _FEW_RECORDS)))
    if type(value) is list or type(value) is tuple:
        return any(map(is_array, value[:_FEW_RECORDS]))
    return is_array(value)


def field_names(value: object) -> tuple[str, ...] | list[str]:
    """Those of a named tuple."""
    names = () if type(value) is tuple else class_attribute(type(value), "_fields")
    return names if type(names) is tuple else ()


def key_text(key: object) -> str:
    if type(key) is str:
        return shorten(key, 80)
    if is_a(key, enum.Enum):
        return str(field(key, "_value_" if is_a(key, str) else "_name_"))
    if is_a(key, str):
        return shorten(str.__str__(key), 80)
    return str(key) if type(key) in (int, float, bool) else type(key).__name__


def items_of(value: Any) -> list[Any] | tuple[Any, ...] | None:
    """The items of a list or of a tuple without names."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, list):
        return list.copy(value)
    return tuple(tuple.__iter__(value)) if issubclass(kind, tuple) and not field_names(value) else None


def is_number_list(value: object, *, may_be_losses: bool = False) -> bool:
    """Whether it is a list of values, such as token ids. Stored one by one, they would give the sample away."""
    items = items_of(value)
    if items is None or len(items) < 2 or not all(map(_is_one_number, items[:MAX_LEAVES])):
        return False
    if may_be_losses and len(items) <= _MOST_LOSSES:
        return len(items) > 2 and not any(map(_is_fraction, items))
    return True


def _is_text_list(value: object) -> bool:
    """Whether it holds a text for each sample, such as a file's name."""
    items = items_of(value)
    return items is not None and len(items) > _FEW_RECORDS and is_one_of(items[0], str, bytes, PurePath)


def _is_one_number(value: object) -> bool:
    if is_array(value):
        return math.prod(shape_of(value)) == 1 and (is_tensor(value) or host_number(value) is not None)
    return is_one_of(value, int, float, np.number, np.bool_)


def _is_fraction(number: object) -> bool:
    return is_a(number, float) or (not is_a(number, int) and "float" in dtype_name(number))


class Field(NamedTuple):
    """What each of many like records holds at one path. Records that hold None there are left out."""

    members: Sequence[Any]


def _fields_of(records: Sequence[Any]) -> list[tuple[str, Field]] | None:
    """None unless they are containers of one class with the same keys."""
    first = records[0]
    kind: Any = type(first)
    if is_array(first) or issubclass(kind, (int, float, str, np.generic)) or is_number_list(first):
        return None
    inner = children(first, MAX_LEAVES + 1)
    if not inner or not all(map(is_, map(type, records), repeat(kind))):
        return None
    columns: Iterable[Sequence[Any]]
    if kind is list or (issubclass(kind, tuple) and kind.__iter__ is tuple.__iter__):
        if len(set(map(list.__len__ if kind is list else tuple.__len__, records))) > 1:
            return None
        columns = zip(*records, strict=True)
    elif kind is dict and _have_the_same_keys(records):
        columns = zip(*map(dict.values, records), strict=True)
    else:
        keyed = [dict(children(record, MAX_LEAVES + 1) or ()) for record in records]
        if len(keyed[0]) != len(inner) or any(each.keys() != keyed[0].keys() for each in keyed):
            return None
        columns = ([each[key] for each in keyed] for key, _ in inner)
    return [
        (key, Field([member for member in column if member is not None]))
        for (key, _), column in zip(inner, columns, strict=False)
    ]


def _may_be_samples(records: Sequence[Any], may_be_losses: bool) -> bool:
    """Even a short list may be, if its records hold bare numbers. A path each would give those labels away."""
    if len(records) > _FEW_RECORDS:
        return True
    if type(records) is not list or len(records) <= 2 or is_array(records[0]) or is_number_list(records[0]):
        return False
    items = (item for _, item in children(records[0]) or () if not (is_array(item) and shape_of(item)))
    return any(_is_one_number(item) and not (may_be_losses and _is_fraction(item)) for item in items)


def _by_field(records: Sequence[Any]) -> list[tuple[str, Field]] | None:
    if is_number_list(records[0]):  # such as sentences of token ids
        are_alike = all(type(record) is list or type(record) is tuple for record in records)
        return [("*", Field(records))] if are_alike else None
    fields = _fields_of(records)
    return fields and [(f"*.{key}", field) for key, field in fields]


def _have_the_same_keys(records: Sequence[dict[object, object]]) -> bool:
    """By identity and in one order, as the keys of a dict display are. Comparing could run the user's code."""
    first = list(records[0])
    if len(first) > MAX_LEAVES or set(map(len, records)) != {len(first)}:
        return False
    return all(map(is_, chain.from_iterable(records), cycle(first)))


def walk(value: object, may_be_losses: bool, by_field: bool) -> tuple[list[tuple[str, Any]], bool]:
    """The `leaves`, and whether any were left out. With `by_field`, many like records give a `Field` a path."""
    found: list[tuple[str, Any]] = []
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", value, ())]
    left_out = False
    for _ in range(MAX_LEAVES * 8):
        if not pending or len(found) == MAX_LEAVES:
            break
        path, item, ancestors = pending.pop()
        kind = type(item)
        if is_array(item):
            found.append((path, item))
            continue
        if item is None or id(item) in ancestors or (kind is Field and not item.members):
            continue
        inner: Sequence[tuple[str, object]] | None = None
        if kind is Field:
            inner = _fields_of(item.members)
        elif not is_number_list(item, may_be_losses=may_be_losses) and not _is_text_list(item):
            if by_field and (kind is list or kind is tuple) and _may_be_samples(item, may_be_losses):
                inner = _by_field(item[:MAX_RECORDS])
                left_out = left_out or len(item) > MAX_RECORDS
            if inner is None:
                inner = children(item, MAX_LEAVES + 1)
        if inner is None or len(ancestors) == MAX_DEPTH:
            found.append((path, item))
            left_out = left_out or bool(inner)
        else:
            prefix, ancestors = path and f"{path}.", (*ancestors, id(item))
            pending += [(prefix + key, child, ancestors) for key, child in reversed(inner)]
    return found, left_out or bool(pending)


@unobserved
def leaves(value: object) -> list[tuple[str, Any]]:
    """The first leaves of a nested value, with their paths. None has no leaf, and a list of numbers or texts is one."""
    return walk(value, may_be_losses=True, by_field=False)[0]


def text_length(value: Any) -> int | None:
    """The length of a string or of bytes."""
    if is_a(value, str):
        return str.__len__(value)
    return bytes.__len__(value) if is_a(value, bytes) else None


def state_summary(key: str, value: object) -> str:
    """A short text for a value in an engine's state. It holds no secret, and no sample of a batch or output."""
    if type(value) is float:
        return repr(value)
    return _keyed_summary(key, value, key in ("batch", "output"), 2)


@unobserved
def _keyed_summary(key: str, value: object, is_data: bool, depth: int) -> str:
    can_be_secret = not (value is None or is_one_of(value, float, bool) or is_array(value))
    return MASK if can_be_secret and is_secret(key) else _summary(value, is_data, depth)


def _summary(value: Any, is_data: bool, depth: int) -> str:
    kind = type(value)
    if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 256):
        return repr(value)
    if (length := text_length(value)) is not None:
        return f"{kind.__name__}[{length}]" if is_data else _quoted(value)
    if is_array(value) or is_one_of(value, np.number, np.bool_):
        shape = shape_of(value)
        number = None if shape else host_number(value)
        text = f"{dtype_name(value)}{list(shape)}" if number is None else f"{number:.9g}"
        return f"tensor({text})" if is_tensor(value) else text
    if is_a(value, enum.Enum) and not is_data:
        return shorten(str(field(value, "_name_")), MAX_TEXT)
    if is_a(value, PurePath) and not is_data:
        return shorten(mask_text(PurePath.__str__(value)), MAX_TEXT)
    items = items_of(value)
    if is_data and items is not None:
        are_records = _may_be_samples(items, may_be_losses=True) and bool(children(items[0], 1))
        if are_records or is_number_list(items, may_be_losses=depth == 2):
            return f"{kind.__name__}[{len(items)}]"
    inner = children(value, _SHOWN_ITEMS + 1) if depth else None
    if inner is None:
        return f"<{kind.__name__}>"
    shown = inner[:_SHOWN_ITEMS] if items is None else _named_by_neighbours(items[:_SHOWN_ITEMS])
    texts = [_keyed_summary(key, item, is_data, depth - 1) for key, item in shown]
    if items is None:
        texts = [f"{key}: {text}" for (key, _), text in zip(inner, texts, strict=False)]
    if len(inner) > _SHOWN_ITEMS:
        texts.append("...")
    text = ", ".join(texts)
    return shorten(f"{{{text}}}" if items is None else f"[{text}]", MAX_TEXT)


def _named_by_neighbours(items: Sequence[object]) -> list[tuple[str, object]]:
    """In `["--token", x]` and `("password", x)`, the item before a secret is its name."""
    names = ["", *(item if type(item) is str and announces_secret(item) else "" for item in items)]
    return list(zip(names, items, strict=False))


def _quoted(text: Any) -> str:
    """Masked before it is shortened, as half a secret would not be recognised."""
    beginning = (str if is_a(text, str) else bytes).__getitem__(text, slice(10 * MAX_TEXT))
    return shorten(mask_text(repr(beginning)), 80)


def as_json(value: object) -> str:
    """JSON text of a tracked value. One that has none, or a long one, becomes its bounded repr as a JSON string."""
    try:
        text = ""
        for piece in json.JSONEncoder(default=_numpy_item).iterencode(value):
            text += piece
            if len(text) > MAX_JSON:
                raise ValueError("too long")
        return json.dumps(_masked(json.loads(text)))
    except Exception as error:
        raise_if_interruption(error)
    return json.dumps(shorten(mask_text(_Repr().repr(value)), MAX_TEXT))


class _Repr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = MAX_TEXT

    def repr_instance(self, value: object, level: int) -> str:
        """An object's own `__repr__` is the user's code, and a tensor's waits for its device."""
        return state_summary("", value)


def _masked(value: object, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: _masked(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name) for name, item in _named_by_neighbours(value)]
    if isinstance(value, str):
        return MASK if is_secret(key) else mask_text(value)
    return value


def _numpy_item(value: object) -> object:
    if is_one_of(value, np.number, np.bool_):
        return np.asarray(value).item()
    raise TypeError
