"""The line that made a handler which a framework attached, found in the user's source.

MONAI attaches all of a workflow's handlers in its constructor, so the line that attached them tells nothing.
"""

import ast
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from event_recorder.introspect.python.frames import is_machinery, is_users, location_text
from event_recorder.introspect.python.source import syntax_of_file

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
#: How many variables may lie between the constructor's call and the statement that hands it to the framework.
_MOST_HOPS = 3

_syntax_of_file = lru_cache(maxsize=4)(syntax_of_file)


def lines_that_made(class_name: str) -> list[str]:
    """The calls of this class that feed the user's running statement, in order. Empty unless a library is at work."""
    frame = _user_frame_behind_library()
    if frame is None:
        return []
    file, line = frame.f_code.co_filename, frame.f_lineno
    earlier = [node for node in _statements(_syntax_of_file(file), frame) if node.lineno <= line]
    feeding = [node for node in earlier if line <= (node.end_lineno or 0)]
    for _ in range(_MOST_HOPS + 1):
        calls = [node for statement in feeding for node in ast.walk(statement) if _calls(node, class_name)]
        if calls:
            return [location_text(file, number) for number in sorted(getattr(call, "lineno", line) for call in calls)]
        feeding = [source for statement in feeding for source in _sources(statement, earlier)]
        feeding = list(dict.fromkeys(feeding))
    return []


def _user_frame_behind_library() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    has_library = False
    while frame is not None and not is_users(frame.f_code.co_filename):
        has_library = has_library or not is_machinery(frame.f_code.co_filename)
        frame = frame.f_back
    return frame if has_library else None


def _statements(tree: ast.AST, frame: FrameType) -> list[ast.stmt]:
    """Those of the frame's own function and of the scopes around it, by line."""
    found: list[ast.stmt] = []
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, _SIMPLE_STATEMENTS):
            found.append(node)
        elif not isinstance(node, ast.FunctionDef) or node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            pending += ast.iter_child_nodes(node)
    return sorted(found, key=lambda statement: statement.lineno)


def _calls(node: ast.AST, class_name: str) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name == class_name
    return False


def _sources(statement: ast.stmt, earlier: list[ast.stmt]) -> Iterator[ast.stmt]:
    """For each variable that the statement reads: its latest assignment, and what was added to it since."""
    read = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    for source in reversed([node for node in earlier if node.lineno < statement.lineno]):
        match source:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if name in read:
                read.remove(name)
                yield source
            case ast.AugAssign(ast.Name(name)) | ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) if name in read:
                yield source
