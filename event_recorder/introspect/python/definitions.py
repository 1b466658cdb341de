"""Finding in the user's source the line that made a module, or that computed a variable."""

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from event_recorder.introspect.python.frames import file_and_line, location_text
from event_recorder.introspect.python.source import syntax_of_file

_SINGULAR_CALLS = frozenset(
    {"log", "log2", "log10", "log1p", "logit", "exp", "sqrt", "rsqrt", "reciprocal", "div", "pow", "acos", "std", "var"}
)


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
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def singular_assignment(location: str) -> tuple[str, str] | None:
    """The variable and `file:line` of the only division, logarithm or the like that feeds this line in its function.

    Autograd knows nothing of values without a gradient, such as a ratio of class counts.
    """
    file, line = file_and_line(location)
    functions = [node for node in ast.walk(syntax_of_file(file)) if _is_function_around(node, line)]
    if not functions:
        return None
    earlier = [node for node in _simple_statements(functions[-1]) if node.lineno <= line]
    if not earlier or _is_singular(earlier[-1]):
        return None
    needed = _names(earlier.pop(), ast.Load)
    found = []
    for statement in reversed(earlier):
        if written := _names(statement, ast.Store) & needed:
            needed |= _names(statement, ast.Load)
            if _is_singular(statement):
                found.append((min(written), location_text(file, statement.lineno)))
    return found[0] if len(found) == 1 else None


def _is_function_around(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0)


def _simple_statements(function: ast.AST) -> list[ast.stmt]:
    kinds = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
    return sorted((node for node in ast.walk(function) if isinstance(node, kinds)), key=lambda node: node.lineno)


def _names(statement: ast.AST, use: type) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _is_singular(statement: ast.AST) -> bool:
    return any(_singular_parts(statement))


def _singular_parts(statement: ast.AST) -> Iterator[bool]:
    for node in ast.walk(statement):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            yield not isinstance(node.right, ast.Constant)
        elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Div):
            yield not isinstance(node.value, ast.Constant)
        elif isinstance(node, ast.Call):
            yield _last_name(node.func) in _SINGULAR_CALLS
