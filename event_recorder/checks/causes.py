"""Folding effects into their causes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from event_recorder.checks.findings import SEVERITIES, Finding, led_to
from event_recorder.checks.registry import Rule

#: A cause may first show a little after its effect: a stale gradient needs a second step.
_SLACK_ITERATIONS = 1


@dataclass(eq=False)
class Found:
    """A finding with the rule that made it."""

    finding: Finding
    rule: Rule


def fold(found: Sequence[Found]) -> list[Found]:
    """The findings that nothing explains, each with all that follows from it."""
    direct = {cause: [effect for effect in found if _explains(cause, effect)] for cause in found}
    explained = {effect for effects in direct.values() for effect in effects}
    folded: set[Found] = set()
    causes = []
    # Those that nothing explains come first. Any that are left then explain each other in a circle.
    for cause in sorted(found, key=lambda one: one in explained):
        if cause not in folded:
            effects = _reachable(cause, direct)
            folded.update(effects)
            causes.append(Found(_with_effects(cause.finding, [effect.finding for effect in effects]), cause.rule))
    return causes


def _reachable(cause: Found, direct: dict[Found, list[Found]]) -> list[Found]:
    reached = [cause]
    for one in reached:
        reached += [effect for effect in direct[one] if effect not in reached]
    return reached[1:]


def _explains(cause: Found, effect: Found) -> bool:
    if cause.rule is effect.rule or effect.rule.root or effect.finding.kind not in cause.rule.explains:
        return False
    if cause.finding.severity == "note":  # what is often intended must not hide a fault
        return False
    return _overlap(cause.finding, effect.finding) and _in_order(cause.finding, effect.finding)


def _overlap(one: Finding, other: Finding) -> bool:
    return all(one.about[sort] & other.about[sort] for sort in one.about.keys() & other.about.keys())


def _in_order(cause: Finding, effect: Finding) -> bool:
    of_one_engine = cause.engine == effect.engine
    if of_one_engine and cause.engine_run and effect.engine_run and cause.engine_run != effect.engine_run:
        return cause.engine_run < effect.engine_run
    if cause.iteration is None or effect.iteration is None:
        return True
    return cause.iteration <= effect.iteration + _SLACK_ITERATIONS


def _with_effects(cause: Finding, effects: list[Finding]) -> Finding:
    worst = min((finding.severity for finding in (cause, *effects)), key=SEVERITIES.index)
    return replace(cause, severity=worst, message=cause.message + led_to(effects), effects=tuple(effects))


def with_ruled_out(symptom: Finding, kinds: list[str]) -> Finding:
    """Say which causes were looked for and not found."""
    if not kinds:
        return symptom
    effects = led_to(symptom.effects)
    message = f"{symptom.message.removesuffix(effects)} Ruled out: {', '.join(kinds)}.{effects}"
    return replace(symptom, message=message, evidence={**symptom.evidence, "ruled_out": kinds})
