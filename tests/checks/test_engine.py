"""How rules are run, configured and folded, whatever they look for."""

import json
import os
import sys
from pathlib import Path

import pytest

import event_recorder as er
from event_recorder.checks import KINDS, Finding, Row, builtin_rules, explain, kinds, registry, rule, view
from event_recorder.errors import SettingError
from event_recorder.schema import Channel
from tests.checks.lab import Lab, batches
from tests.support import needs, recorded


@pytest.fixture(scope="module")
def run():
    return recorded(Lab().fit, 1)


def always(kind, severity="warning", subject="it", iteration=1, about=None, **options):
    def function(run):
        at = Row(engine="lab", iteration=iteration)
        yield Finding.of(severity, subject, f"There is {kind}.", at=at, about=about, evidence={"n": 1})

    function.__name__ = kind.replace("-", "_")
    return rule(kind, **options)(function)


def tree(findings):
    return [(one.kind, one.severity, [effect.kind for effect in one.effects]) for one in findings]


@rule("long-run", hint="Stop sooner.")
def run_is_long(run, *, steps=20):
    """It has over `steps` steps."""
    for training in run.trainings:
        if training.steps > steps:
            yield Finding.warning("lab", "It is long.", at=training.start, location=training.location)


def test_effects_fold_transitively_and_give_their_severity(run):
    rules = [always("a", explains="b"), always("b", explains="c"), always("c", "error")]
    findings = run.check(rules=rules)
    assert tree(findings) == [("a", "error", ["b", "c"])]
    assert json.loads(json.dumps(findings[0].to_dict()))["effects"][1]["evidence"] == {"n": 1}
    assert "It led to c (it, iteration 1): There is c." in str(findings[0])


def test_ignoring_a_cause_leaves_its_effects(run):
    rules = [always("a", explains="b"), always("b", "error")]
    assert tree(run.check("a", rules=rules)) == [("b", "error", [])]
    assert tree(run.check("b", rules=rules)) == [("a", "warning", [])]
    with pytest.raises(AssertionError, match="There is b"):
        run.assert_healthy("a", rules=rules)


@pytest.mark.parametrize(
    ("cause", "effect"),
    [
        ({"about": {"parameter": ["head"]}}, {"about": {"parameter": ["body"]}}),
        ({"iteration": 9}, {"iteration": 3}),
        ({"severity": "note"}, {}),
        ({}, {"root": True}),
    ],
    ids=["other subject", "earlier", "note", "root"],
)
def test_what_is_no_effect(run, cause, effect):
    findings = run.check(rules=[always("a", explains="b", **cause), always("b", **effect)])
    assert sorted((one.kind, one.effects) for one in findings) == [("a", ()), ("b", ())]


def test_findings_that_explain_each_other_are_not_lost(run):
    assert tree(run.check(rules=[always("a", explains="b"), always("b", explains="a")])) == [("a", "warning", ["b"])]


def test_a_symptom_lists_only_causes_that_were_checked(run):
    silent = rule("silent", explains="pain")(lambda run: [])
    unchecked = rule("unchecked", explains="pain", needs=Channel.UPDATES)(lambda run: [])
    symptom, note = run.check(rules=[always("pain", symptom=True), silent, unchecked])
    assert symptom.message.endswith("Ruled out: silent.")
    assert (note.kind, "unchecked" in note.message) == ("not-checked", True)


def test_a_cause_that_could_not_have_fired_is_not_called_ruled_out(run):
    (symptom,) = run.check(rules=always("not-learning"))
    assert {"missing-zero-grad", "wrong-loss-input"} <= set(symptom.evidence["ruled_out"])
    assert not {"amp-steps-skipped", "scheduler-no-effect", "wrong-batch-axis"} & set(symptom.evidence["ruled_out"])


def test_a_clean_run_says_how_many_checks_ran(run):
    findings = run.check()
    assert repr(findings) == f"{findings.checks} checks ran, and none fired."
    assert run.check(rules=rule("silent")(lambda run: [])).checks == findings.checks + 1 > 50


def test_every_built_in_kind_is_declared_and_has_a_fix():
    assert sorted(kinds.KINDS) == KINDS
    assert {effect for one in builtin_rules() for effect in one.explains} <= set(kinds.KINDS)
    assert [one.name for one in builtin_rules() if not one.hint] == []


@pytest.mark.parametrize("function", [lambda run: 1 / 0, lambda run: ["text"]], ids=["raises", "yields no finding"])
def test_a_broken_rule_is_a_note_and_the_others_run(run, function):
    found, note = run.check(rules=[rule("broken")(function), always("a")])
    assert (found.kind, note.kind, note.severity, note.subject) == ("a", "not-checked", "note", "broken")


def test_a_view_is_computed_once(run):
    calls = []
    counted = view(lambda run, argument: calls.append(argument))
    run.check(rules=[rule(kind)(lambda run: counted(run, 1) or counted(run, 2)) for kind in "ab"])
    assert calls == [1, 2]


def test_an_older_recording_is_not_checked_for_what_it_lacks():
    findings = er.load(Path(__file__).parents[1] / "data" / "format1-finished").check()
    (note,) = [one for one in findings if one.kind == "not-checked"]
    assert (note.subject, "memory-growth" in note.message) == ("release", True)


def test_the_source_line_is_shown_while_the_file_is_unchanged(script, tmp_path):
    script("from ignite.engine import Engine\nEngine(lambda engine, batch: 1 / batch).run([0])", status=1)
    assert "> Engine(lambda engine, batch: 1 / batch)" in repr(er.load(tmp_path / "ignite_debug").check())
    os.utime(tmp_path / "train.py")
    assert er.load(tmp_path / "ignite_debug").check()[0].source is None


@pytest.fixture
def configure(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    return lambda text: (tmp_path / "pyproject.toml").write_text(f"[tool.event-recorder]\n{text}")


def test_the_project_sets_thresholds_and_a_call_replaces_them(run, configure):
    configure("thresholds.long-run.steps = 5")
    assert len(run.check(rules=run_is_long)) == 1
    assert run.check(rules=run_is_long, thresholds={"Long_Run": {"steps": 12}}) == []


def test_the_project_ignores_and_sets_what_fails(run, configure):
    configure('ignore = ["a:i*"]\nfail-on = "Error"')
    rules = [always("a"), always("b"), always("c")]
    assert tree(run.check("c", rules=rules)) == [("b", "warning", [])]
    run.assert_healthy(rules=rules)
    assert len(run.check(rules=rules, fail_on="warning").failures) == 2


def test_a_kind_may_follow_a_subject_that_has_commas(run, tmp_path, configure):
    (tmp_path / "pyproject.toml").write_text('[tool.ignite-event-recorder]\nignore = "a:x, y, B"')
    rules = [always("a", subject="x, y"), always("b"), always("c")]
    assert tree(run.check(rules=rules)) == [("c", "warning", [])]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('ingore = ["slow-data"]', "Did you mean ignore"),
        ('ignore = ["slow-dta"]', "Did you mean slow-data"),
        ("ignore = 3", "not 3"),
        ('fail-on = "note"', "error or warning"),
        ("thresholds.slow-data.shar = 0.5", "Did you mean share"),
        ('thresholds.slow-data.share = "half"', "must be a number"),
        ("thresholds.share = 0.5", "by kind"),
        ("thresholds.slow-data.share = 60", "a share from 0 to 1"),
        ('ignore.detached-graph = ["pooler.*"]', "or a list of them"),
        ("baseline = 3", "takes a folder"),
        ("[tool.ignite-event-recorder]", "two sections"),
        ("ignore = [", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_settings_is_one_line(run, configure, cli, text, said):
    configure(text)
    status, out, error = cli("check", run.path)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert "pyproject.toml" in error
    assert said in error


def test_rules_from_an_entry_point(run, tmp_path, monkeypatch, cli):
    (tmp_path / "team-1.dist-info").mkdir()
    (tmp_path / "team-1.dist-info" / "METADATA").write_text("Name: team\nVersion: 1")
    entries = "[event_recorder.rules]\nteam = team_rules\nlost = no_such_module"
    (tmp_path / "team-1.dist-info" / "entry_points.txt").write_text(entries)
    source = "from event_recorder.checks import *\nmine = rule('mine')(lambda run: [Finding.error('it', 'Wrong.')])"
    (tmp_path / "team_rules.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    registry.installed_rules.cache_clear()
    try:
        assert [(one.kind, one.subject) for one in run.check()] == [("mine", "it"), ("not-checked", "lost")]
        assert cli("check", run.path, "--ignore", "mine")[0] == 0
    finally:
        registry.installed_rules.cache_clear()
        sys.modules.pop("team_rules", None)


def test_what_is_no_rule_is_refused(run):
    with pytest.raises(SettingError, match="decorate"):
        run.check(rules=[print])
    with pytest.raises(SettingError, match="lower-case"):
        rule("My Kind")


def test_an_explanation_has_the_thresholds_and_is_the_text_of_the_docs():
    assert explain("Long_Run", [run_is_long]) == "long-run\n\nIt has over 20 (`steps`) steps.\n\nFix: Stop sooner."
    page = (Path(__file__).parents[2] / "docs" / "checks.md").read_text("utf-8")
    assert f"### {explain(KINDS[0])}" in page


@needs("pytorch-ignite", "0.5", "another epoch_length for a second run")
def test_of_very_many_runs_the_first_the_last_and_the_longest_are_checked():
    lab = Lab()
    with er.record() as recording:
        for number, length in enumerate([1] * 20 + [30] + [1] * 19):
            lab.state.max_epochs = None  # or some releases of Ignite refuse another length
            lab.run(batches(length, number), epoch_length=length)
    found, *_, note = recording.check("repeated-batches", rules=run_is_long)
    assert (found.kind, found.engine_run) == ("long-run", 21)
    assert note.message.startswith("Of 40 training runs, 36 were checked")
