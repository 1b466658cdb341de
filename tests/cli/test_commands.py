import io
import json
import subprocess
import sys

import pytest
from ignite.engine import Engine, Events
from torch import nn

from event_recorder.cli import main
from event_recorder.cli.parser import build_parser
from tests.checks.lab import Lab, Net
from tests.support import idle, recorded, validated_training

COMMANDS = [name for name in build_parser()._subparsers._group_actions[0].choices if name not in ("run", "replay")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, [recorded(validated_training, epochs, directory=folder).path for epochs in (1, 2)]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_path_gets_one_line_and_status_2(cli, tmp_path, command):
    (tmp_path / "file").touch()
    for path, cause in (("nowhere", "does not exist"), ("file", "is a file"), ("", "is not a recording")):
        status, out, err = cli(command, tmp_path / path)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert cause in err


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "watch"])
def test_help_has_an_example_and_json_is_json(cli, runs, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert f"example:\n  event-recorder {command} " in cli(command, "--help")[1]
    status, out, err = cli(command, runs[0], "--json")
    assert (status, err) == (int(command == "diff"), "")
    assert isinstance(json.loads(out), list | dict)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["trace", "--iterations", "5-1"], "such as 1,50-52"),
        (["trace", "--engine", "trainr"], "Did you mean trainer?"),
        (["trace", "--handler", "validat"], "Did you mean validate?"),
        (["trace", "--event", "epoch_complete"], "Did you mean EPOCH_COMPLETED"),
        (["report", "-o", "nowhere/report.html"], "its folder does not exist"),
        (["graph", "-o", "graph.jpg"], "does not end in"),
        (["diff", "--ranks", "0", "1"], "has no rank 1"),
        (["show", "--attempt", "3"], "has no attempt 3"),
        (["check", "--fail-on", "note"], "fail-on is error or warning"),
        (["check", "--explain", "dead-rlu"], "Did you mean dead-relu"),
        (["check", "--baseline", "nowhere"], "does not exist"),
        (["show", "--loud"], "unrecognized arguments"),
    ],
)
def test_a_bad_option_gets_one_line_and_status_2(cli, runs, arguments, cause):
    status, out, err = cli(arguments[0], runs[0], *arguments[1:])
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_show_and_list_take_the_newest_run_first(cli, runs, monkeypatch):
    folder, (older, newer) = runs
    monkeypatch.setenv("HOME", str(folder.parent))
    assert [run["path"] for run in json.loads(cli("list", f"~/{folder.name}", "--json")[1])] == [str(newer), str(older)]
    shown = cli("show", folder)[1]
    for expected in (str(newer), "completed", "2 epochs  16 iterations", "validate", "4 parameters over 16 steps"):
        assert expected in shown


@pytest.mark.parametrize("absent", [["torch", "ignite"], ["torch", "ignite", "matplotlib", "jinja2"]])
def test_reading_works_without_torch_and_ignite_and_names_a_missing_extra(runs, tmp_path, absent):
    source = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from event_recorder.cli import main
print([main([command, {str(runs[0])!r}]) for command in {COMMANDS}])
"""
    done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True)
    statuses = {"diff": 1, "report": 2 * ("jinja2" in absent)}
    assert done.stdout.splitlines()[-1] == str([statuses.get(command, 0) for command in COMMANDS])
    assert done.stderr.count("ignite-event-recorder[report]") == done.stderr.count("\n") == ("jinja2" in absent)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
@pytest.mark.parametrize("command", ["trace", "show", "graph"])
def test_a_name_that_stdout_cannot_encode_is_escaped(recording, monkeypatch, command, encoding):
    def 設定():
        pass

    trainer = Engine(idle)
    trainer.add_event_handler(Events.STARTED, 設定)
    trainer.run([0])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert main([command, str(recording.path)]) == 0
    assert rb"\u8a2d\u5b9a" in sys.stdout.buffer.getvalue()


def test_an_unexpected_failure_is_status_2_and_not_a_finding(cli, runs, monkeypatch):
    monkeypatch.setattr("event_recorder.recording.run_checks", lambda *args, **kwargs: {}["surprise"])
    status, out, err = cli("check", runs[0])
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "check failed unexpectedly: KeyError('surprise')" in err


def test_a_deleted_working_directory_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    status, _, err = cli("show")
    assert (status, err.count("\n")) == (2, 1)
    assert "working directory has been deleted" in err


def test_check_says_which_run_it_read(cli, runs):
    folder, (_, newer) = runs
    assert cli("check", folder)[1].splitlines()[-1] == f"Checked {newer}"


def test_explain_needs_no_recording(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("check", "--explain", "Dead_ReLU")
    assert (status, out.splitlines()[0]) == (0, "dead-relu")
    assert "Fix:" in out


def test_options_and_pyproject_decide_the_status(cli, recording, tmp_path, monkeypatch):
    net = Net()
    net.spare = nn.Linear(2, 2)
    Lab(net).fit(1)
    assert [(found.severity, found.kind) for found in recording.check().problems] == [("warning", "detached-graph")]

    def status(settings, *options):
        (tmp_path / "pyproject.toml").write_text(f"[tool.event-recorder]\n{settings}")
        return cli("check", recording.path, *options)[0]

    monkeypatch.chdir(tmp_path)
    assert [status(""), status("", "--fail-on", "Error"), status("", "--ignore", "detached-graph")] == [1, 0, 0]
    assert [status("fail-on = 'error'"), status("fail-on = 'error'", "--fail-on", "warning")] == [0, 1]
    assert [status("ignore = ['detached-graph']"), status("ignroe = []")] == [0, 2]
