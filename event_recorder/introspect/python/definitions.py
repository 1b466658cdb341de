"""Finding in the user's source the line that made an object."""

import ast
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from event_recorder.introspect.python.frames import location_text
from event_recorder.introspect.python.source import syntax_of_file


class _Call(NamedTuple):
    line: int
    #: The last name of what is called, such as `LSTM`.
    function: str
    #: The variables and attributes that its statement assigns.
    assigned: frozenset[str]


def construction_site(class_name: str, attribute: str, files: Iterable[str]) -> str | None:
    """The `file:line` of the only call of this class, or of the only one that is assigned to `attribute`."""
    for file in files:
        calls = [call for call in _calls_in(file) if call.function == class_name]
        lines = {call.line for call in calls if attribute in call.assigned} or {call.line for call in calls}
        if lines:
            return location_text(file, lines.pop()) if len(lines) == 1 else None
    return None


@lru_cache(maxsize=32)
def _calls_in(file: str) -> list[_Call]:
    tree = syntax_of_file(file)
    assigned: dict[ast.AST, frozenset[str]] = {}
    calls = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            assigned |= dict.fromkeys(ast.walk(node.value), frozenset(map(_last_name, node.targets)))
        elif isinstance(node, ast.Call):
            calls.append(_Call(node.lineno, _last_name(node.func), assigned.get(node, frozenset())))
    return calls


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Attribute(_, name) | ast.Name(name):
            return name
    return ""
