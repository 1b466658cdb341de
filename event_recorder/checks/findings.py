"""What a rule reports, and how it reads."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
import pandas as pd

from event_recorder.text import listing, plural, printable, wrap

Severity = Literal["error", "warning", "note"]
#: The worst first.
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
NOT_CHECKED = "not-checked"
_MOST_EFFECTS = 5


@dataclass(frozen=True)
class Finding:
    """Rules make one with `Finding.error`, `.warning`, `.note` or `.of`. Its kind and hint come from the rule."""

    kind: str
    severity: Severity
    subject: str
    engine: str | None
    #: Where it first shows, counted by the outermost engine.
    iteration: int | None
    #: The user's `file:line` to change.
    location: str | None
    message: str
    hint: str
    engine_run: int | None = None
    #: The numbers behind the message.
    evidence: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: The findings that follow from this one, directly or not.
    effects: tuple["Finding", ...] = ()
    #: The text of the line at `location`, if the file is at hand and unchanged.
    source: str | None = None
    #: The name of the rule function that found it.
    rule: str | None = None
    #: The things concerned, by sort. Findings that name the same sort overlap only if they share one of it.
    about: Mapping[str, frozenset[Hashable]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(
        cls,
        severity: Severity,
        subject: str,
        message: str,
        *,
        at: object = None,
        location: str | None = None,
        hint: str | None = None,
        about: Mapping[str, Iterable[Hashable]] | None = None,
        evidence: Mapping[str, Any] | None = None,
    ) -> "Finding":
        """`at` is the row where it first shows, which gives the engine, its run, the iteration and the optimizer.

        Without a `location`, it has that of the row, or else the line that ran the engine.
        `about` narrows what it concerns, as in `{"parameter": names}`.
        """
        if severity not in SEVERITIES:
            raise ValueError(f"a severity is error, warning or note, not {severity!r}")

        def cell(name: str) -> Any:
            return _plain(getattr(at, name, None))

        concerned = {sort: frozenset(things) for sort, things in (about or {}).items()}
        if cell("optimizer_id") is not None:
            concerned.setdefault("optimizer", frozenset([cell("optimizer_id")]))
        iteration = _whole(getattr(at, "root_iteration", cell("iteration")))
        return cls(
            kind="",
            severity=severity,
            subject=str(subject),
            engine=cell("engine"),
            iteration=iteration,
            location=_plain(location) or cell("location"),
            message=str(message),
            hint=hint or "",
            engine_run=_whole(cell("engine_run")),
            evidence={str(name): _plain(value) for name, value in (evidence or {}).items()},
            about=concerned,
        )

    @classmethod
    def error(cls, subject: str, message: str, **details: Any) -> "Finding":
        """Certainly wrong."""
        return cls.of("error", subject, message, **details)

    @classmethod
    def warning(cls, subject: str, message: str, **details: Any) -> "Finding":
        """Wrong unless the user has an unusual reason."""
        return cls.of("warning", subject, message, **details)

    @classmethod
    def note(cls, subject: str, message: str, **details: Any) -> "Finding":
        """Often intended."""
        return cls.of("note", subject, message, **details)

    def to_dict(self) -> dict[str, Any]:
        plain = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "about"}
        return plain | {"evidence": dict(self.evidence), "effects": [effect.to_dict() for effect in self.effects]}

    def __str__(self) -> str:
        lines = [f"{self.severity}: {self.kind}: {self.subject}"]
        if place := _joined(self.engine, _when(self), self.location):
            lines.append(f"  {place}")
        if self.source:
            lines.append(f"    > {self.source}")
        lines += wrap(printable(self.message.removesuffix(led_to(self.effects))), first="  ")
        for effect in Findings(self.effects).problems[:_MOST_EFFECTS]:
            lines += wrap(printable(f"It led to {_mention(effect)}: {effect.message}"), first="  ", later="    ")
        if self.hint:
            advice, *commands = self.hint.split("\n")  # a command must stay on one line, to be copied
            lines += [*wrap(printable(f"Fix: {advice}"), first="  "), *(f"    {command}" for command in commands)]
        return "\n".join(map(printable, lines))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Findings(list[Finding]):
    """The worst first."""

    #: The mildest severity that fails a check.
    fail_on: Severity = "warning"
    #: How many rules ran.
    checks = 0

    @property
    def problems(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self if finding.severity != "note"]

    @property
    def failures(self) -> list[Finding]:
        """The findings that are as bad as `fail_on`, or worse."""
        return [finding for finding in self if SEVERITIES.index(finding.severity) <= SEVERITIES.index(self.fail_on)]

    @property
    def all_clear(self) -> str:
        """What can be said of a run without problems. It is no proof of health."""
        if any(finding.kind != NOT_CHECKED for finding in self):
            return f"{plural(self.checks, 'check')} ran, and none gave an error or a warning."
        return f"{plural(self.checks, 'check')} ran, and none fired."

    def __repr__(self) -> str:
        paragraphs = list(map(str, self))
        if not self.problems:
            paragraphs.insert(0, self.all_clear)
        return "\n\n".join(paragraphs)


def led_to(effects: Sequence[Finding]) -> str:
    """The sentence with which a cause's message ends."""
    mentions = listing(map(_mention, Findings(effects).problems), _MOST_EFFECTS)
    return mentions and f" It led to {mentions}."


def _mention(effect: Finding) -> str:
    return f"{effect.kind} ({_joined(effect.subject, _when(effect))})"


def _when(finding: Finding) -> str | None:
    return None if finding.iteration is None else f"iteration {finding.iteration}"


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def _whole(value: Any) -> int | None:
    number = _plain(value)
    return None if number is None else int(number)


def _plain(value: Any) -> Any:
    """A value that JSON can hold: NaN becomes None, and an infinity text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
