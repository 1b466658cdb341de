"""Wording shared by everything that prints or stores text."""

import re
import textwrap
from collections.abc import Iterable
from difflib import get_close_matches


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot steer a terminal or add lines."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("._")[:80] or "_"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def short_location(location: str) -> str:
    """`train.py:40`, without the folders."""
    return re.split(r"[/\\]", location)[-1]


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"
    if seconds >= 100:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"{count:,} {noun}"
    ending = "es" if noun.endswith(("s", "tch")) else "s"
    return f"{count:,} {noun}{ending}"


def listing(names: Iterable[str], limit: int = 3) -> str:
    """`a, b, c and 37 more`."""
    unique = list(dict.fromkeys(names))
    rest = len(unique) - limit
    return ", ".join(unique[:limit]) + (f" and {rest} more" if rest > 0 else "")


def aligned(rows: list[list[str]], right: tuple[int, ...] = ()) -> list[str]:
    """Rows as lines of columns. `right` lists the columns that are aligned to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return lines


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what a mistyped name was meant to be."""
    by_case = {candidate.lower(): candidate for candidate in sorted(known)}
    close = get_close_matches(name.lower(), by_case, n=3, cutoff=0.5)
    close += [candidate for candidate in by_case if name.lower() in candidate]
    if close:
        return f"Did you mean {listing(by_case[match] for match in close)}?"
    return f"Known: {listing(by_case.values(), 8)}." if by_case else "There are none."


def wrap(text: str, width: int = 110, first: str = "", later: str = "  ") -> list[str]:
    """Lines with these indents. A path or an option is never split, so that it can be copied."""
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )
