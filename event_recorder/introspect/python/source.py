"""The syntax tree of a function, from its source file."""

import ast
import linecache
import re
from functools import lru_cache
from types import CodeType

from event_recorder.interrupts import raise_if_interruption
from event_recorder.introspect.python.frames import file_and_line

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-+#\d.]*[a-z]")


def syntax_of(code: CodeType) -> Function | None:
    """None if the source is not at hand, as for `python -c`."""
    candidates = _functions(code.co_filename).get((code.co_firstlineno, code.co_name), [])
    if len(candidates) > 1:  # several lambdas on one line
        used = {*code.co_names, *code.co_freevars, *code.co_varnames, *(c for c in code.co_consts if type(c) is str)}
        return min(candidates, key=lambda node: len(_words(node) ^ used))
    return candidates[0] if candidates else None


def _words(function: Function) -> set[object]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.Constant: "value"}
    return {getattr(node, fields[type(node)]) for node in ast.walk(function) if type(node) in fields}


def line_at(location: str | None) -> str:
    """The text at `file:line`; empty if it is not at hand."""
    return "" if location is None else linecache.getline(*file_and_line(location))


def syntax_of_file(filename: str) -> ast.Module:
    """Empty if the source is not at hand."""
    # Escapes are blanked because parsing would repeat any warning about them.
    source = re.sub(r"\\[^\n'\"]", "__", "".join(linecache.getlines(filename)))
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise_if_interruption(error)
        return ast.Module([], [])


@lru_cache(maxsize=32)
def _functions(filename: str) -> dict[tuple[int, str], list[Function]]:
    found: dict[tuple[int, str], list[Function]] = {}
    for node in ast.walk(syntax_of_file(filename)):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((first, node.name), []).append(node)
    return found


def fixed_wording(text: str, code: CodeType) -> str:
    """`text` with `...` for each part that does not stand in the strings of this code."""
    strings = [constant for constant in code.co_consts if type(constant) is str]
    if text in strings:
        return text
    # A single word, such as a dict's key, may be in the text by chance.
    pieces = {piece for string in strings for piece in _PLACEHOLDER.split(string) if " " in piece and piece.strip()}
    if not pieces:
        return "..."
    fixed = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    parts = re.split(f"({fixed})", text)
    return "".join(part if part in pieces else "..." for part in parts if part)
