"""A kind of finding in words, from its rules' docstrings: for `check --explain` and for docs/checks.md."""

import re
from collections.abc import Iterable, Sequence

from event_recorder.checks.config import parse_kind
from event_recorder.checks.findings import NOT_CHECKED
from event_recorder.checks.registry import Rule, all_rules
from event_recorder.text import wrap
from event_recorder.views.tables import grouped

_WIDTH = 118
_NOT_CHECKED = (
    "A note that says what could not be judged: a channel was off, the run was sampled or cut short, an older "
    "release made the recording, or a rule raised an exception."
)


def explain(kind: str, rules: Rule | Iterable[Rule] = ()) -> str:
    """Each way in which this kind is found, with its thresholds and its fix."""
    known = all_rules(rules)
    kind = parse_kind(kind, known)
    return f"{kind}\n\n{describe(kind, known)}"


def describe(kind: str, rules: Sequence[Rule]) -> str:
    """As Markdown that also reads well in a terminal."""
    if kind == NOT_CHECKED:
        return _filled(_NOT_CHECKED)
    own = [rule for rule in rules if rule.kind == kind]
    bullet = "- " if len(own) > 1 else ""
    paragraphs = []
    for hint, routes in grouped(own, "hint").items():
        paragraphs.append("\n".join(_filled(_route(rule), bullet) for rule in routes))
        if hint:
            paragraphs.append(_filled(f"Fix: {hint}"))
    if effects := sorted({effect for rule in own for effect in rule.explains} - {kind}):
        paragraphs.append(_filled(f"It can lead to {', '.join(f'`{effect}`' for effect in effects)}."))
    return "\n\n".join(paragraphs)


def _route(rule: Rule) -> str:
    """The docstring, with each threshold's value at its first mention. "A share of" becomes a percentage."""
    text = rule.description
    for name, value in rule.thresholds.items():
        shown = repr(value)
        if isinstance(value, int | float):
            shown = f"{value:g}"
        if rule.takes_share(name):
            text = re.sub(f"[Aa] share of `{name}`", f"{value * 100:g}% (`{name}` = {shown})", text, count=1)
        elif f"`{name}`" in text:
            text = text.replace(f"`{name}`", f"{shown} (`{name}`)", 1)
        else:
            text += f" `{name}` is {shown}."
    return text


def _filled(text: str, bullet: str = "") -> str:
    return "\n".join(wrap(text, _WIDTH, bullet, " " * len(bullet)))
