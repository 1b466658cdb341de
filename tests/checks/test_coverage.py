"""No rule goes untested or undocumented."""

import math
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from event_recorder.checks import KINDS, builtin_rules

ROOT = Path(__file__).parents[2]
each_rule = pytest.mark.parametrize("rule", builtin_rules(), ids=lambda rule: rule.name)


@cache
def cases():
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "from tests.checks.cases " in path.read_text("utf-8")]
    modules = [import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)) for path in files]
    return [value for module in modules for name, value in vars(module).items() if name.startswith("test_")]


def spellings(rule):
    """A case counts once for each of its parameters, apart from `faulty`."""
    count = 0
    for case in (case for case in cases() if rule in getattr(case, "faulty_for", ())):
        marks = [mark for mark in getattr(case, "pytestmark", ()) if mark.name == "parametrize"]
        count += math.prod(len(mark.args[1]) for mark in marks if mark.args[0] != "faulty")
    return count


@each_rule
def test_a_rule_has_two_spellings_of_its_fault_a_healthy_case_and_a_docstring(rule):
    """Rules that go by clocks, by other runs or by how a process ended see nothing of how a script is spelt."""
    sees_the_script = not (rule.baseline or rule.across_ranks or rule.kind.startswith(("slow", "run-failed")))
    assert spellings(rule) >= (2 if sees_the_script else 1), "too few faulty cases; see cases.py"
    assert any(rule in getattr(case, "healthy_for", ()) for case in cases()), "no healthy case; see cases.py"
    assert rule.function.__doc__


def test_rules_have_different_names():
    names = [rule.name for rule in builtin_rules()]
    assert sorted(names) == sorted(set(names))
    assert len(KINDS) >= 47
