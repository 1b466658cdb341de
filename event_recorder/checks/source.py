"""The user's line that a finding points at: its text, and the comment that silences the finding."""

import re
import tokenize
from contextlib import suppress
from itertools import islice
from pathlib import Path

from event_recorder.checks.evidence import Evidence, view
from event_recorder.masking import mask_text
from event_recorder.text import shorten

_LONGEST = 100
_IGNORE = re.compile(r"#\s*event[-_]recorder\s*:\s*ignore\s*\[([^]]*)\]", re.IGNORECASE)
_UNREADABLE = (OSError, SyntaxError, ValueError, tokenize.TokenError)


def file_and_line(location: str | None) -> tuple[Path, int] | None:
    """None for a place that is in no file, such as a notebook's cell."""
    name, _, number = (location or "").rpartition(":")
    if name.endswith(".py") and number.isdecimal():
        return Path(name), int(number)
    return None


@view
def source_line(run: Evidence, location: str | None) -> str | None:
    """None unless the file is at hand, and has not changed since the run began."""
    if place := file_and_line(location):
        path, number = place
        with suppress(*_UNREADABLE):
            if path.is_file() and path.stat().st_mtime_ns <= run.manifest.started_ns:
                with tokenize.open(path) as file:
                    line = next(islice(file, number - 1, None), "")
                return shorten(mask_text(line.strip()), _LONGEST) or None
    return None


def kinds_ignored_at(run: Evidence, location: str | None) -> list[str]:
    """The kinds in a line's `# event-recorder: ignore[...]`. A comment that was added after the run counts too."""
    if place := file_and_line(location):
        return _ignore_comments(run, place[0]).get(place[1], [])
    return []


@view
def _ignore_comments(run: Evidence, path: Path) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    if not path.is_file():
        return found
    with suppress(*_UNREADABLE), tokenize.open(path) as file:
        for token in tokenize.generate_tokens(file.readline):
            if token.type == tokenize.COMMENT:
                kinds = " ".join(_IGNORE.findall(token.string))
                found[token.start[0]] = kinds.lower().replace("_", "-").replace(",", " ").split()
    return found
