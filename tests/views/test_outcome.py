"""Whether an exception was a failure: `show`, `list` and `check` give one answer."""

import json
import sys
from contextlib import suppress

import pytest
from ignite.engine import Engine

import event_recorder as er
from tests.checks.lab import Lab
from tests.support import TRAINING, recorded

PRUNED = TRAINING + "try:\n    Engine(lambda engine, batch: 1 / 0).run([0])\nexcept ZeroDivisionError:\n    pass\n"


@pytest.fixture
def verdict(cli):
    def of(path):
        shown = json.loads(cli("show", path, "--json")[1])
        (listed,) = json.loads(cli("list", path, "--json")[1])
        has_failed = {"severity": "error", "kind": "run-failed"} in listed["findings"]
        assert shown["outcome"] == listed["outcome"]
        assert has_failed == ("\nTraceback" in cli("show", path)[1])
        return shown["outcome"], has_failed

    return of


def prune():
    with suppress(ZeroDivisionError):
        Engine(lambda engine, batch: 1 / 0).run([0])


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc tells the exit status")
@pytest.mark.parametrize(("status", "expected"), [(0, ("interrupted", False)), (1, ("failed", True))])
def test_a_caught_exception_is_a_failure_if_the_process_then_exits_with_an_error(
    script, tmp_path, verdict, status, expected
):
    script(PRUNED + f"sys.exit({status})", status=status)
    assert verdict(tmp_path / "ignite_debug") == expected


def test_an_exception_is_no_failure_while_its_process_lives(recording, verdict):
    prune()
    assert verdict(recording.path) == ("running", False)


def test_an_evaluation_afterwards_does_not_make_a_terminated_training_completed(verdict):
    def program():
        lab = Lab()
        lab.each_epoch(lab.terminate).fit()
        lab.validate()

    assert verdict(recorded(program).path) == ("terminated", False)


def test_ctrl_c_is_an_interruption(verdict):
    def interrupt(engine, batch):
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), er.record() as recording:
        Engine(interrupt).run([0])
    assert verdict(recording.path) == ("interrupted", False)


@pytest.mark.parametrize(("then", "expected"), [("fit", ("completed", False)), ("validate", ("failed", True))])
def test_without_an_exit_status_it_counts_whether_the_training_went_on(verdict, then, expected):
    def program():
        lab = Lab().each_epoch(lambda: 1 / 0)
        with suppress(ZeroDivisionError):
            lab.fit()
        getattr(Lab(), then)()

    recording = recorded(program)
    (path,) = recording.path.glob("manifest-*.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "exit_status": -1}))
    assert verdict(recording.path) == expected
