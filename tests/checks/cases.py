"""Decorators that make a test of a small training. Every rule needs two faulty ones and a healthy one.

    @twins(gradient_is_kept_after_step, subject="head", iteration=2)
    def test_only_the_body_is_cleared(faulty):
        ...

The function is recorded in this process, on the steady clock, and may take fixtures. One that takes `script` or `job`
is not recorded: what it ran is checked. One that returns a recording, or findings, is judged by those. If a line of the
function ends in `# fault`, the finding must point at it.
"""

import inspect
import re

import pytest

import event_recorder as er
from event_recorder.checks import Findings


def faulty(rule, *, subject="", iteration=None, severity=None, says="", effects=(), also=(), **record_options):
    """`rule` reports it, and is no other's effect. The only other errors or warnings are of the kinds in `also`."""

    def judge(findings, experiment):
        own = [finding for finding in findings if finding.rule == rule.name and subject in finding.subject]
        assert own, f"{rule.name} did not report {subject or 'it'}:\n{findings!r}"
        finding = own[0]
        assert finding.severity in ([severity] if severity else ["error", "warning"]), str(finding)
        assert iteration in (None, finding.iteration), str(finding)
        assert says in finding.message, str(finding)
        assert set(effects) <= {effect.kind for effect in finding.effects}, str(finding)
        if marked := _marked_lines(experiment):
            assert finding.location in marked, str(finding)
        _assert_none(other for other in findings.problems if other is not finding and other.kind not in also)

    def decorate(experiment):
        return _as_test(experiment, judge, record_options, faulty_for=[rule])

    decorate.judge, decorate.record_options = judge, record_options
    return decorate


def healthy(*rules, **record_options):
    """It resembles what these rules look for, and gets no error or warning from any rule."""
    return lambda experiment: _as_test(experiment, _judge_healthy, record_options, healthy_for=rules)


def twins(rule, **expected):
    """Both tests from one function, which takes `faulty`. The keywords are those of the decorator `faulty`."""
    as_faulty = faulty(rule, **expected)

    def judge_healthy(findings, experiment):
        _judge_healthy(findings, experiment)
        if expected.get("severity") == "note":
            _assert_none(finding for finding in findings if finding.rule == rule.name)

    def decorate(experiment):
        judges = {True: as_faulty.judge, False: judge_healthy}
        test = _as_test(experiment, judges, as_faulty.record_options, faulty_for=[rule], healthy_for=[rule])
        return pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "healthy"])(test)

    return decorate


def _judge_healthy(findings, experiment):
    _assert_none(findings.problems)


def _assert_none(findings):
    unexpected = "\n\n".join(map(str, findings))
    assert not unexpected, f"These were not expected:\n\n{unexpected}"


def _as_test(experiment, judge, record_options, faulty_for=(), healthy_for=()):
    signature = inspect.signature(experiment)

    def test(request, **arguments):
        findings = _findings(request, experiment, arguments, record_options)
        _assert_none(
            finding for finding in findings if finding.kind == "not-checked" and finding.rule
        )  # rules that raised
        (judge[arguments["faulty"]] if isinstance(judge, dict) else judge)(findings, experiment)

    request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = signature.replace(parameters=[request, *signature.parameters.values()])
    test.__name__, test.__doc__, test.__module__ = experiment.__name__, experiment.__doc__, experiment.__module__
    test.__dict__.update(experiment.__dict__, faulty_for=list(faulty_for), healthy_for=list(healthy_for))
    return test


def _findings(request, experiment, arguments, record_options):
    ignore = []
    if arguments.keys() & {"script", "job"}:
        ignore = ["slow-data", "slow-handler", "slowing-down"]  # another process is not on the steady clock
        result = experiment(**arguments)
        recording = er.load(request.getfixturevalue("tmp_path") / "ignite_debug")
    else:
        request.getfixturevalue("steady_clock")
        with er.record(**record_options) as recording:
            result = experiment(**arguments)
    if isinstance(result, Findings):
        return result
    return (result if isinstance(result, er.Recording) else recording).check(ignore)


def _marked_lines(experiment):
    """Not those of a script's source, whose file is another."""
    if inspect.signature(experiment).parameters.keys() & {"script", "job"}:
        return []
    lines, first = inspect.getsourcelines(experiment)
    file = inspect.getsourcefile(experiment)
    return [f"{file}:{number}" for number, line in enumerate(lines, first) if re.search(r"# fault$", line.rstrip())]
