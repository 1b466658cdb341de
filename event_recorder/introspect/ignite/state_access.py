"""What a handler may do to an engine, inferred from its source without running any of it.

The source is walked once, through every branch that can be taken, with the real objects that its names are bound to.
"""

import argparse
import ast
import builtins
import enum
import functools
import types
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ignite.engine.engine import Engine

from event_recorder.identity import is_a
from event_recorder.interrupts import tolerating
from event_recorder.introspect.python.frames import in_package, is_users, location_text
from event_recorder.introspect.python.objects import ABSENT, attributes, class_attribute, closure_of
from event_recorder.introspect.python.source import syntax_of
from event_recorder.schema import ITERATION_EVENTS, event_name

_MAX_DEPTH = 4
_MAX_CALLS = 64
_UNKNOWN = object()
_REQUESTS = {
    "terminate": "should_terminate",
    "terminate_epoch": "should_terminate_single_epoch",
    "interrupt": "should_interrupt",
}
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "barrier", "broadcast", "gather", "reduce", "scatter")
Names = MutableMapping[str, Any]


class Access(NamedTuple):
    kind: str
    engine: Any
    key: str | None
    location: str | None = None


@dataclass(frozen=True, eq=False)
class _Path:
    """An engine's state, or with a key, something in it."""

    engine: Any
    key: str = ""
    #: The user's line that names it.
    location: str | None = None


@dataclass(frozen=True, eq=False)
class _Member:
    """A method of an engine or of its metrics."""

    owner: Any
    name: str


def infer(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Access]:
    walk = _Walk()
    with tolerating(RecursionError):
        walk.call(function, list(args), dict(kwargs))
    found = list(walk.found.values())
    # `Metric.completed` has a branch for dicts of results, which says nothing beside a key that is known.
    named = {id(a.engine) for a in found if a.kind == "write" and (a.key or "").startswith("metrics.")}
    return [a for a in found if not (a.kind == "write" and a.key == "metrics" and id(a.engine) in named)]


class _Walk:
    def __init__(self) -> None:
        self.found: dict[tuple[str, int, str | None], Access] = {}
        self._stack: list[types.CodeType] = []
        self._calls = 0
        self._line = 0

    def note(self, kind: str, engine: Any, key: str | None, location: str | None = None) -> None:
        self.found.setdefault((kind, id(engine), key), Access(kind, engine, key, location))

    def use(self, *values: Any, kind: str = "read") -> Any:
        for value in values:
            if type(value) is _Path and value.key:
                self.note(kind, value.engine, value.key, value.location)
        return _UNKNOWN

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(callee) is _Member:
            return self._call_member(callee, args, kwargs)
        if is_a(callee, functools.partial):
            return self.call(callee.func, [*callee.args, *args], {**callee.keywords, **kwargs})
        if type(callee) is types.MethodType:
            if is_a(callee.__self__, Engine) and hasattr(Engine, getattr(callee, "__name__", "")):
                return self._call_member(_Member(callee.__self__, callee.__name__), args, kwargs)
            return self.call(callee.__func__, [callee.__self__, *args], kwargs)
        if type(callee) is types.FunctionType:
            return self._call_function(callee, args, kwargs)
        if any(callee is builtin for builtin in (getattr, hasattr, setattr, delattr)) and len(args) > 1:
            value = self._attribute(args[0], args[1]) if type(args[1]) is str else _UNKNOWN
            self.use(*args[2:])
            if callee is getattr:
                return value
            return self.use(value, kind="read" if callee is hasattr else "write")
        method = class_attribute(type(callee), "__call__")
        if type(method) is types.FunctionType and not is_a(callee, type):
            return self.call(method, [callee, *args], kwargs)
        return self.use(callee, *args, *kwargs.values())

    def _call_member(self, member: _Member, args: list[Any], kwargs: dict[str, Any]) -> Any:
        owner, name = member.owner, member.name
        self.use(*args, *kwargs.values())
        if type(owner) is _Path:
            if name == "get_event_attrib_value":
                if args and (type(args[0]) is str or is_a(args[0], enum.Enum)):
                    self.note("read", owner.engine, "iteration" if event_name(args[0]) in ITERATION_EVENTS else "epoch")
            elif name == "update":
                for key in kwargs:
                    self.note("write", owner.engine, f"metrics.{key}", owner.location)
                if args:
                    self.note("write", owner.engine, "metrics", owner.location)
            elif name != "clear":
                self.use(self._item(owner, args[0]) if args else owner)
        elif name == "run":
            self.note("run", owner, None)
            return _Path(owner)
        elif name in _REQUESTS:
            self.note("write", owner, _REQUESTS[name])
        return _UNKNOWN

    def _call_function(self, function: types.FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(inner := attributes(function).get("__wrapped__")) is types.FunctionType and inner is not function:
            return self._call_function(inner, args, kwargs)
        code = function.__code__
        if ".distributed" in (function.__module__ or "") and not is_users(code.co_filename):
            if function.__name__.startswith(_COLLECTIVES):
                self.note("collective", None, function.__name__)
            return self.use(*args, *kwargs.values())
        readable = is_users(code.co_filename) or in_package(code.co_filename, "ignite")
        within_limits = len(self._stack) < _MAX_DEPTH and self._calls < _MAX_CALLS and code not in self._stack
        node = syntax_of(code) if readable and within_limits else None
        if node is None:
            return self.use(*args, *kwargs.values())

        names = dict.fromkeys(code.co_varnames + code.co_cellvars, _UNKNOWN)
        names |= closure_of(function)
        positional = code.co_varnames[: code.co_argcount]
        names |= zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        names |= {**(function.__kwdefaults__ or {}), **dict(zip(positional, args, strict=False)), **kwargs}
        self.use(*args[len(positional) :])
        scope = ChainMap(names, function.__globals__, vars(builtins))
        self._stack.append(code)
        self._calls += 1
        for statement in node.body if isinstance(node.body, list) else [node.body]:
            self.use(self._evaluate(statement, scope))
        self._stack.pop()
        return _UNKNOWN

    def _evaluate(self, node: ast.AST, names: Names) -> Any:
        self._line = getattr(node, "lineno", self._line)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return names.get(name, _UNKNOWN)
            case ast.Attribute(owner, name):
                return self._attribute(self._evaluate(owner, names), name)
            case ast.Subscript(owner, key):
                return self._item(self._evaluate(owner, names), self._evaluate(key, names))
            case ast.Call(callee, args, keywords):
                values = [self._evaluate(arg, names) for arg in args]
                named = {keyword.arg: self._evaluate(keyword.value, names) for keyword in keywords}
                self.use(named.pop(None, None))
                return self.call(self._evaluate(callee, names), values, {k or "": v for k, v in named.items()})
            case ast.Assign(targets, source):
                self._assign(targets, self._evaluate(source, names), names)
            case ast.AnnAssign(target, _, ast.expr() as source) | ast.NamedExpr(target, source):
                self._assign([target], self._evaluate(source, names), names)
            case ast.Delete(targets):
                self._assign(targets, _UNKNOWN, names)
            case ast.AugAssign(target, _, source):
                self._assign([target], self.use(self._evaluate(target, names), self._evaluate(source, names)), names)
            case ast.Expr(ast.Call() as call):
                self._evaluate(call, names)
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                self.use(self._item(self._evaluate(right, names), self._evaluate(left, names)))
            case ast.If(test, body, orelse) if (holds := self._setting(test, names)) is not None:
                self.use(*(self._evaluate(statement, names) for statement in (body if holds else orelse)))
            case ast.For(target, source, body):
                for item in self._items(self._evaluate(source, names)):
                    self._assign([target], item, names)
                    self.use(*(self._evaluate(statement, names) for statement in body))
            case ast.FunctionDef() | ast.ClassDef() | ast.Raise() | ast.Lambda():
                pass  # these do not run now, or only on the way out
            case _:
                self.use(*[self._evaluate(child, names) for child in ast.iter_child_nodes(node)])
        return _UNKNOWN

    def _setting(self, test: ast.expr, names: Names) -> bool | None:
        """The value of a condition that is fixed for the run: an upper-case constant or a command-line switch."""
        value = None
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return None if (holds := self._setting(operand, names)) is None else not holds
            case ast.Name(name) if name.isupper():
                value = names.get(name)
            case ast.Attribute(ast.Name(owner), name) if type(names.get(owner)) is argparse.Namespace:
                value = vars(names[owner]).get(name)
        return value if type(value) is bool else None

    def _items(self, container: Any) -> Sequence[Any]:
        if type(container) in (list, tuple) and 0 < len(container) <= 8:
            return list(container)
        return [self.use(container)]

    def _assign(self, targets: Sequence[ast.expr], value: Any, names: Names) -> None:
        for target in targets:
            if isinstance(target, ast.Name):
                is_alias = type(value) is not _Path or value.key in ("", "metrics")
                names[target.id] = value if is_alias else self.use(value)
            elif isinstance(target, ast.Tuple | ast.List):
                self._assign(target.elts, self.use(value), names)
            else:
                self.use(value)
                self.use(self._evaluate(target, names), kind="write")

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is _Path:
            if not owner.key:
                if name == "get_event_attrib_value":
                    return _Member(owner, name)
                file = self._stack[-1].co_filename
                location = location_text(file, self._line) if is_users(file) else None
                return _UNKNOWN if name.startswith("_") else replace(owner, key=name, location=location)
            return _Member(owner, name) if owner.key == "metrics" else self.use(owner)
        if owner is _UNKNOWN or type(owner) is _Member:
            return _UNKNOWN
        if is_a(owner, Engine):
            if name == "state":
                return _Path(owner)
            if callable(getattr(Engine, name, None)):
                return _Member(owner, name)
        # `inspect.getattr_static` would swallow a signal handler's `TypeError`.
        value = attributes(owner).get(name, class_attribute(owner if is_a(owner, type) else type(owner), name))
        if value is ABSENT:
            return _UNKNOWN
        if type(value) is staticmethod:
            return value.__func__
        is_method = type(value) is types.FunctionType and name not in attributes(owner) and not is_a(owner, type)
        return types.MethodType(value, owner) if is_method and owner is not None else value

    def _item(self, owner: Any, key: Any) -> Any:
        self.use(key)
        if type(owner) is _Path:
            return replace(owner, key=f"metrics.{key}") if owner.key == "metrics" and type(key) is str else owner
        if type(owner) in (dict, list, tuple) and type(key) in (str, int):
            with tolerating(LookupError, TypeError):
                return owner[key]
        return _UNKNOWN
