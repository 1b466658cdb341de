"""The length of the user's data, without calling a `__len__` of theirs: that may shuffle, or take minutes.

A `__len__` that only returns some arithmetic on its fields is worked out from its source. For any other, this
remembers the answers that Ignite and torch's samplers got.
"""

import ast
import builtins
import math
import operator
import types
from collections.abc import Callable
from typing import Any

from torch.utils import data as torch_data

from event_recorder.identity import ByIdentity, is_one_of
from event_recorder.interrupts import tolerating
from event_recorder.introspect.python.objects import ABSENT, class_attribute, field
from event_recorder.introspect.python.source import syntax_of
from event_recorder.introspect.torch.tensors import is_array, shape_of, unobserved

UNKNOWN = -1
_MAX_DEPTH = 12
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS = (min, max, int, math.ceil, math.floor)
_answers: ByIdentity[int] = ByIdentity()


class _Unknown(Exception):
    """Only the user's code could tell."""


def remember(data: object, length: int) -> None:
    if type(data).__weakrefoffset__:
        _answers.put(data, length)


@unobserved
def length_of(data: object) -> int:
    with tolerating(_Unknown, ArithmeticError, LookupError, TypeError, ValueError):
        return max(_length(data, _MAX_DEPTH), UNKNOWN)
    return UNKNOWN


def _length(data: Any, depth: int) -> int:
    method = class_attribute(type(data), "__len__")
    if method is ABSENT or not depth:
        raise _Unknown
    if is_array(data):
        return shape_of(data)[0]
    if type(method) is types.WrapperDescriptorType or getattr(method, "__module__", "").startswith("pandas."):
        return len(data)
    try:
        return _worked_out(data, method, depth - 1)
    except _Unknown:
        if (answer := _answers.get(data)) is None:
            raise
        return answer


def _worked_out(data: object, method: object, depth: int) -> int:
    if method is torch_data.DataLoader.__len__:
        if is_one_of(dataset := field(data, "dataset"), torch_data.IterableDataset):
            return _batches(data, _length(dataset, depth))
        batch_sampler = field(data, "batch_sampler")
        return _length(field(data, "sampler") if batch_sampler is None else batch_sampler, depth)
    if method is torch_data.BatchSampler.__len__:
        return _batches(data, _length(field(data, "sampler"), depth))
    if method is torch_data.RandomSampler.__len__:
        return _number(field(data, "_num_samples") or _length(field(data, "data_source"), depth))
    if type(method) is types.FunctionType and (function := syntax_of(method.__code__)) is not None:
        match function.body:
            case [ast.Return(ast.expr() as value)] | [ast.Expr(ast.Constant()), ast.Return(ast.expr() as value)]:
                own = {method.__code__.co_varnames[0]: data}
                return _number(_evaluate(value, {**vars(builtins), **method.__globals__, **own}, depth))
    raise _Unknown


def _batches(batcher: object, samples: int) -> int:
    size = field(batcher, "batch_size")
    if size is None:
        return samples
    return samples // _number(size) if field(batcher, "drop_last") is True else -(-samples // _number(size))


def _number(value: object) -> int:
    if type(value) is not int:
        raise _Unknown
    return value


def _evaluate(node: ast.expr, names: dict[str, object], depth: int) -> Any:
    def number(operand: ast.expr) -> Any:
        value = _evaluate(operand, names, depth)
        return value if type(value) is float else _number(value)

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in names:
            return names[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -number(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](number(left), number(right))
        case ast.Attribute(owner, name):
            thing = _evaluate(owner, names, depth)
            found = shape_of(thing) if is_array(thing) and name == "shape" else field(thing, name)
            if found is not ABSENT:
                return found
        case ast.Subscript(owner, key) if type(items := _evaluate(owner, names, depth)) in (list, tuple, dict):
            if type(index := _evaluate(key, names, depth)) in (int, str):
                return items[index]
        case ast.Call(ast.Attribute(owner, "size"), [axis], []) if is_array(array := _evaluate(owner, names, depth)):
            return shape_of(array)[number(axis)]
        case ast.Call(callee, arguments, []):
            function = _evaluate(callee, names, depth)
            if function is len:
                return _length(_evaluate(arguments[0], names, depth), depth)
            if any(function is known for known in _FUNCTIONS):
                return function(*map(number, arguments))
    raise _Unknown
