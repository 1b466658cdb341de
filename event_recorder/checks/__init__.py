"""Diagnosis: rules read a recording's `Evidence` and yield `Finding`s. docs/checks.md lists them."""

from event_recorder.checks.evidence import Curve, EngineRun, Evidence, view
from event_recorder.checks.explain import explain
from event_recorder.checks.findings import Finding, Findings
from event_recorder.checks.registry import Rule, builtin_rules, rule
from event_recorder.checks.runner import run_checks
from event_recorder.views.tables import Row, grouped

__all__ = [
    "KINDS",
    "Curve",
    "EngineRun",
    "Evidence",
    "Finding",
    "Findings",
    "Row",
    "Rule",
    "builtin_rules",
    "explain",
    "grouped",
    "rule",
    "run_checks",
    "view",
]

KINDS = sorted({known.kind for known in builtin_rules()})
