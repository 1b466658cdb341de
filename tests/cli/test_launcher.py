"""`event-recorder run`, with real programs."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import event_recorder as er
from event_recorder.cli.parser import OPTIONS_OF_VARIABLES
from event_recorder.settings import VARIABLES
from tests.support import recorded, torchrun, validated_training

posix = pytest.mark.skipif(os.name != "posix", reason="signals and process groups")

#: Stands in for a training, which would spend seconds importing torch: it copies a run, as if this launch had made it.
REPLAY = """
import json, os, pathlib, shutil, sys
run = shutil.copytree(sys.argv[1], pathlib.Path(os.environ["IGNITE_DEV_DEBUG_DIR"], f"run-{os.getpid()}"))
for path in run.glob("manifest-*.json"):
    manifest = json.loads(path.read_text())
    manifest["settings"]["started_by"] = sys.argv[3] or os.environ["IGNITE_DEV_DEBUG_STARTED_BY"]
    path.write_text(json.dumps(manifest))
sys.exit(int(sys.argv[2]))
"""

COUNT_SIGNALS = """
import signal, sys, time
caught = []
signal.signal(int(sys.argv[1]), lambda *_: caught.append(1))
print("ready", flush=True)
while not caught:
    time.sleep(0.01)
time.sleep(0.6)
sys.exit(10 + len(caught))
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def runs():
    return {"healthy": recorded(validated_training), "faulty": recorded(validated_training, 2, float("inf"))}


def start(source, *args):
    command = [sys.executable, "-m", "event_recorder", "run", "--", sys.executable, "-c", source, *map(str, args)]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    assert launcher.stdout.readline() == b"ready\n"
    launcher.stdout.close()
    return launcher


def test_each_variable_has_an_option():
    assert ["IGNITE_DEV_DEBUG", *OPTIONS_OF_VARIABLES] == list(VARIABLES)


def test_options_become_variables_over_those_that_are_set(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("IGNITE_DEV_DEBUG_EVERY", "3")
    monkeypatch.setenv("IGNITE_DEV_DEBUG_LEVEL", "1")
    options = ["--level", "2", "--tag", "lr=0.1", "--tag", "best", "--skip", "a", "--skip", "b", "--fake-data"]
    source = "import json, os, sys; json.dump({**os.environ, 'argv': sys.argv[1:]}, open('seen', 'w'))"
    status, _, err = cli("run", *options, "--", sys.executable, "-c", source, "--level", "--", "x")
    seen = {
        name.removeprefix("IGNITE_DEV_DEBUG_"): value for name, value in json.loads(Path("seen").read_text()).items()
    }
    expected = {"IGNITE_DEV_DEBUG": "1", "EVERY": "3", "LEVEL": "2", "TAGS": "lr=0.1,best", "SKIP": "a;b"}
    expected |= {"FAKE_DATA": "1", "DIR": str(tmp_path / "ignite_debug"), "argv": ["--level", "--", "x"]}
    assert {name: seen[name] for name in expected} == expected
    assert status == 0
    assert "nothing was recorded" in err


def test_python_is_that_of_the_active_virtual_environment(tmp_path):
    venv.create(tmp_path / "venv")
    scripts = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    libraries = [str(Path(er.__file__).parent.parent), sysconfig.get_path("purelib")]
    activated = {"PATH": os.pathsep.join([str(scripts), os.environ["PATH"]]), "PYTHONPATH": os.pathsep.join(libraries)}
    command = [scripts / "python", "-m", "event_recorder", "run", "--", "python", "-c", "import sys; print(sys.prefix)"]
    done = subprocess.run(command, env=os.environ | activated, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip()).samefile(tmp_path / "venv")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--every", "0"], "--every: '0' is not auto or a whole number"),
        (["--fail-on", "all"], "fail-on is error or warning"),
        (["--ignore", "slow-dta"], "Did you mean slow-data"),
        (["--baseline", "nowhere"], "does not exist"),
    ],
)
def test_a_bad_option_is_refused_before_the_program_starts(cli, arguments, cause):
    status, _, err = cli("run", *arguments, "--", sys.executable, "-c", "open('started', 'w')")
    assert (status, err.count("\n"), Path("started").exists()) == (2, 1, False)
    assert cause in err


@pytest.mark.parametrize(("command", "cause"), [([], "nothing to run"), (["train.py"], "-- python train.py")])
def test_a_command_that_cannot_run(cli, command, cause):
    status, _, err = cli("run", *command)
    assert status == 2
    assert cause in err


@pytest.mark.parametrize(
    ("run", "own_status", "options", "expected"),
    [
        ("healthy", 0, ["--fail-on", "warning"], 0),
        ("faulty", 0, [], 0),
        ("faulty", 0, ["--fail-on", "error"], 1),
        ("faulty", 7, ["--fail-on", "error"], 7),
    ],
)
def test_findings_decide_only_the_status_of_a_program_that_succeeded(cli, runs, run, own_status, options, expected):
    status, out, err = cli("run", *options, sys.executable, "-c", REPLAY, runs[run].path, own_status, "")
    assert (status, out) == (expected, "")
    assert repr(runs[run].check()) in err


def test_fail_on_in_the_settings_decides_the_status_too(cli, runs, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.event-recorder]\nfail-on = "warning"')
    assert cli("run", "--", sys.executable, "-c", REPLAY, runs["faulty"].path, 0, "")[0] == 1


def test_a_gate_does_not_pass_on_the_run_of_another_launch(cli, runs):
    status, _, err = cli("run", "--fail-on", "error", sys.executable, "-c", REPLAY, runs["healthy"].path, 0, "other")
    assert status == 2
    assert "nothing was recorded" in err


@posix
@pytest.mark.parametrize(("send", "name"), [("kill", "SIGTERM"), ("killpg", "SIGINT")])
def test_the_program_gets_a_signal_once_whether_the_launcher_or_the_group_was_sent_it(send, name):
    number = int(getattr(signal, name))
    launcher = start(COUNT_SIGNALS, number)
    getattr(os, send)(launcher.pid, number)
    assert launcher.wait(60) == 11


@posix
def test_a_program_that_dies_of_a_signal(cli):
    launcher = start("import time; print('ready', flush=True); time.sleep(60)")
    launcher.terminate()
    assert launcher.wait(60) == -signal.SIGTERM
    assert cli("run", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")[0] == 137


def test_a_job_under_torchrun(cli, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text("from ignite.engine import Engine; Engine(lambda engine, batch: None).run([0, 1])")
    options = ["--name", "job", "--tag", "nodes=1", "--fail-on", "warning"]
    status, _, err = cli("run", *options, "--", sys.executable, *torchrun(), "train.py")
    recording = er.load()
    assert (status, recording.name, recording.tags) == (0, "job", {"nodes": "1"})
    assert sorted(recording.steps.global_rank) == [0, 0, 1, 1]
    assert err.count("Checked ") == 1
