"""What a user can set about a check: in a call, and under `[tool.event-recorder]` in pyproject.toml."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from event_recorder.checks.findings import NOT_CHECKED, SEVERITIES, Finding, Severity
from event_recorder.checks.registry import Rule
from event_recorder.errors import SettingError
from event_recorder.text import nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: By kind, and then by the name of a rule's keyword.
Thresholds = Mapping[str, Mapping[str, float]]
_KEYS = ("ignore", "fail-on", "thresholds", "baseline")
#: The command's name, and the distribution's.
_SECTIONS = ("event-recorder", "ignite-event-recorder")


@dataclass
class Config:
    rules: Sequence[Rule]
    #: Kinds, each with a pattern for the subject.
    ignored: list[tuple[str, str]] = field(default_factory=list)
    #: None unless it was asked for. `check` then fails on a warning, and `run` never fails.
    fail_on: Severity | None = None
    thresholds: dict[tuple[str, str], float] = field(default_factory=dict)
    #: The folders of good runs.
    baseline: list[Path] = field(default_factory=list)

    @classmethod
    def load(cls, rules: Sequence[Rule]) -> "Config":
        """From the nearest pyproject.toml that has the section, in the working directory or above it."""
        config = cls(rules)
        for folder in (Path.cwd(), *Path.cwd().parents):
            path = folder / "pyproject.toml"
            try:
                if (section := _read_section(path)) is not None:
                    config._apply(section, folder)
                    break
            except SettingError as error:
                raise SettingError(f"{path}: {error}") from None
        return config

    def _apply(self, section: Mapping[str, Any], folder: Path) -> None:
        given = {_word(key): value for key, value in section.items()}
        for key in given.keys() - _KEYS:
            raise SettingError(f"[tool.event-recorder] has no key {key!r}. {nearest(key, _KEYS)}")
        self.update(given.get("ignore", ()), given.get("fail-on"), given.get("thresholds"))
        paths = _texts(given.get("baseline", ()), "baseline takes a folder")
        self.baseline = [folder / Path(path.strip()).expanduser() for path in paths]

    def update(self, ignore: str | Iterable[str], fail_on: str | None, thresholds: Thresholds | None) -> None:
        """`ignore` adds to what is set, and the others replace it."""
        self.ignored += self._parse_ignore(ignore)
        if fail_on is not None:
            self.fail_on = parse_fail_on(fail_on)
        if thresholds is not None:
            self.thresholds.update(self._parse_thresholds(thresholds))

    def ignores(self, finding: Finding) -> bool:
        patterns = (pattern for kind, pattern in self.ignored if kind == finding.kind)
        return any(finding.subject == pattern or fnmatchcase(finding.subject, pattern) for pattern in patterns)

    def thresholds_of(self, rule: Rule) -> dict[str, float]:
        own = {name: value for (kind, name), value in self.thresholds.items() if kind == rule.kind}
        return {name: value for name, value in own.items() if name in rule.thresholds}

    def _parse_ignore(self, ignore: str | Iterable[str]) -> Iterator[tuple[str, str]]:
        # A subject may hold commas too, so one ends it only where a kind follows.
        any_kind = "|".join({NOT_CHECKED, *(rule.kind for rule in self.rules)}).replace("-", "[-_]")
        next_entry = re.compile(rf",\s*(?=(?:{any_kind})\s*(?:[,:]|$))", re.IGNORECASE)
        for text in _texts(ignore, "ignore takes `kind` or `kind:subject`"):
            for entry in next_entry.split(text):
                kinds, _, pattern = entry.partition(":")
                for kind in kinds.replace(",", " ").split():
                    yield parse_kind(kind, self.rules), pattern.strip() or "*"

    def _parse_thresholds(self, thresholds: Thresholds) -> Iterator[tuple[tuple[str, str], float]]:
        if not isinstance(thresholds, Mapping) or not all(isinstance(one, Mapping) for one in thresholds.values()):
            raise SettingError("thresholds are given by kind, as in thresholds.slow-data.share = 0.6")
        for given_kind, values in thresholds.items():
            kind = parse_kind(given_kind, self.rules)
            known = {name for rule in self.rules if rule.kind == kind for name in rule.thresholds}
            for given_name, value in values.items():
                name = given_name if given_name in known else _word(given_name).replace("-", "_")
                users = [rule for rule in self.rules if rule.kind == kind and name in rule.thresholds]
                if name not in known:
                    raise SettingError(f"{kind} has no threshold {given_name!r}. {nearest(name, known)}")
                if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
                    raise SettingError(f"the threshold {name} of {kind} must be a number, not {value!r}")
                if not 0 <= value <= 1 and any(rule.takes_share(name) for rule in users):
                    raise SettingError(f"the threshold {name} of {kind} is a share from 0 to 1, not {value!r}")
                yield (kind, name), value


def parse_kind(text: str, rules: Iterable[Rule]) -> str:
    kind = _word(text)
    known = {rule.kind for rule in rules}
    if kind not in known and kind != NOT_CHECKED:
        raise SettingError(f"there is no kind of finding called {kind!r}. {nearest(kind, known)}")
    return kind


def parse_fail_on(text: object) -> Severity:
    word = _word(str(text)).removesuffix("s")
    for severity in SEVERITIES[:2]:
        if word == severity:
            return severity
    raise SettingError(f"fail-on is error or warning, not {text!r}")


def _texts(given: object, refusal: str) -> list[str]:
    """One text or a list of them. A table is neither, although it can be iterated."""
    items = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        items = list(given)
    for item in items:
        if not isinstance(item, str):
            raise SettingError(f"{refusal}, or a list of them: not {item!r}")
    return list(map(str, items))


def _word(text: str) -> str:
    return text.strip().lower().replace("_", "-")


def _read_section(path: Path) -> Mapping[str, Any] | None:
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return None
    if "event-recorder" not in _word(text):  # a broken file that is not about us is no reason to fail
        return None
    try:
        tools = tomllib.loads(text).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"it is not valid TOML: {error}") from None
    sections = [value for name, value in tools.items() if _word(name) in _SECTIONS]
    if len(sections) > 1:
        raise SettingError("there are two sections of settings; keep [tool.event-recorder]")
    if sections and not isinstance(sections[0], dict):
        raise SettingError("[tool.event-recorder] must be a table")
    return next(iter(sections), None)
