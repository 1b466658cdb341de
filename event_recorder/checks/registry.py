"""How a function becomes a rule, and where rules are found."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from event_recorder.checks.findings import NOT_CHECKED, Finding
from event_recorder.checks.kinds import KINDS, Kind
from event_recorder.errors import SettingError
from event_recorder.schema import Channel

ENTRY_POINT_GROUP = "event_recorder.rules"
RuleFunction = Callable[..., Iterable[Finding]]


@dataclass(frozen=True)
class Rule:
    """One route to one kind of fault. `rule` describes the fields."""

    kind: str
    function: RuleFunction
    needs: Channel
    tables: tuple[str, ...]
    explains: frozenset[str]
    hint: str
    symptom: bool
    root: bool
    across_ranks: bool
    baseline: bool

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", self.kind)

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.function) or self.name.replace("_", " ")).split())

    @property
    def thresholds(self) -> dict[str, Any]:
        """The function's keyword-only defaults."""
        parameters = inspect.signature(self.function).parameters.values()
        return {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}

    def takes_share(self, threshold: str) -> bool:
        """Whether a threshold lies between 0 and 1, as its docstring says."""
        return f"share of `{threshold}`" in self.description


def rule(
    kind: str,
    *,
    needs: Channel = Channel.EVENTS,
    tables: str | Iterable[str] = (),
    explains: str | Iterable[str] = (),
    hint: str = "",
    symptom: bool = False,
    root: bool = False,
    across_ranks: bool = False,
    baseline: bool = False,
) -> Callable[[RuleFunction], Rule]:
    """Make a rule of a function that takes an `Evidence` and yields `Finding`s.

    Its docstring is its documentation, and its keyword-only defaults are thresholds that users can set. A rule of a
    built-in kind has what `kinds.py` declares for it, and these arguments add to that.

    Args:
        kind: Such as `dead-relu`. Several rules may share one.
        needs: Without these channels, the kind is reported as not checked.
        tables: Likewise for a `table` or `table.column` that an older recording may lack.
        explains: The kinds that this one causes. They become its effects.
        hint: The fix, unless the finding has its own.
        symptom: It names no cause, so a finding that nothing explains lists the causes that were ruled out.
        root: Its findings are never the effect of another.
        across_ranks: It takes a list with each rank's evidence, once for each distributed job.
        baseline: It runs only when there are good runs to compare with, in `run.baselines`.
    """
    if not isinstance(kind, str) or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", kind) or kind == NOT_CHECKED:
        raise SettingError(f"a rule's kind is lower-case words joined by hyphens, as in @rule('my-kind'): not {kind!r}")
    if not isinstance(needs, Channel):
        raise SettingError(f"a rule's needs are channels, such as Channel.OPTIM | Channel.GRADS: not {needs!r}")

    declared = KINDS.get(kind, Kind())

    return partial(
        Rule,
        kind,
        needs=needs | declared.needs,
        tables=_words(tables),
        explains=frozenset(_words(explains) + _words(declared.explains)),
        hint=hint or declared.hint,
        symptom=symptom or declared.symptom,
        root=root,
        across_ranks=across_ranks,
        baseline=baseline,
    )


def _words(given: str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, str):
        return tuple(given.split())
    return tuple(given)


def rules_in(source: object) -> list[Rule]:
    """The rules in a module or a list, or a single one."""
    if isinstance(source, Rule):
        return [source]
    if isinstance(source, ModuleType):
        return [value for value in vars(source).values() if isinstance(value, Rule)]
    if isinstance(source, Iterable) and not isinstance(source, str):
        return [found for item in source for found in rules_in(item)]
    raise SettingError(f"{source!r} is not a rule; decorate its function with event_recorder.checks.rule")


@cache
def builtin_rules() -> tuple[Rule, ...]:
    package = import_module("event_recorder.checks.rules")
    modules = [import_module(found.name) for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    return tuple(dict.fromkeys(rules_in(modules)))


@cache
def installed_rules() -> tuple[tuple[Rule, ...], dict[str, Exception]]:
    """The rules that other packages declare, and the error of each entry point that could not be loaded."""
    found: list[Rule] = []
    broken = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found += rules_in(entry.load())
        except Exception as error:
            broken[entry.name] = error
    return tuple(found), broken


def all_rules(extra: object = ()) -> list[Rule]:
    return list(dict.fromkeys([*builtin_rules(), *installed_rules()[0], *rules_in(extra)]))
