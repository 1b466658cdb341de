"""Set-up for the project's own tests, which use the plugin's `recording` fixture as any user would."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from tests.warm import Server

pytest_plugins = ["pytester", "tests.clock"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=20, help="how often the kill test kills a training process")
    parser.addoption("--signals", choices=["seeded", "timer"], default="seeded", help="how the signal test sends them")


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    """A fault of the recorder's own fails the test, instead of giving a warning."""
    monkeypatch.setattr("event_recorder.runtime.faults.strict", True)


@pytest.fixture(scope="session")
def warm():
    if not hasattr(os, "fork"):
        pytest.skip("this needs fork")
    server = Server()
    yield server
    server.close()


def _environment(on, env, variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("IGNITE_DEV_DEBUG")}
    environment |= {"IGNITE_DEV_DEBUG_STRICT": "1", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    environment |= {"IGNITE_DEV_DEBUG": on} if on is not None else {}
    return environment | {f"IGNITE_DEV_DEBUG_{name}": str(value) for name, value in variables.items()}


@pytest.fixture
def script(tmp_path, request):
    """Run source code as train.py. Keywords set variables: LEVEL= is IGNITE_DEV_DEBUG_LEVEL.

    It runs in a fork of a warm interpreter, unless it is `cold`, has a launcher, or is not waited for.
    """

    def run(source, *args, on="1", status=0, launcher=(), wait=True, cold=False, env=None, **variables):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        environment = _environment(on, env, variables)
        command = [sys.executable, *launcher, "train.py", *args]
        options = {"cwd": tmp_path, "env": environment, "text": True}
        if not wait:
            return subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **options)
        if cold or launcher or not hasattr(os, "fork"):
            done = subprocess.run(command, capture_output=True, timeout=240, **options)
        else:
            (done,) = request.getfixturevalue("warm").run(command[1:], tmp_path, [environment])
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def job(tmp_path, warm):
    """Run source code on two ranks. `launcher(rank)` gives a launcher's variables; `statuses=None` accepts any."""

    def run(source, *args, launcher=None, statuses=(0, 0), on="1", **variables):
        from tests.support import free_port  # it imports torch, which must see OMP_NUM_THREADS

        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        launcher = launcher or (lambda rank: {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"})
        environments = [_environment(on, address | launcher(rank), variables) for rank in "01"]
        ranks = warm.run(["train.py", *args], tmp_path, environments)
        assert statuses in (None, tuple(rank.returncode for rank in ranks)), "".join(rank.stderr for rank in ranks)
        return ranks

    return run


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its exit status, stdout and stderr."""
    from event_recorder.cli import main

    def run(*args):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def program():
    """The path of a system program. Without it the test is skipped, except in CI."""

    def find(name):
        path = shutil.which(name)
        if path is None and not os.environ.get("CI"):
            pytest.skip(f"{name} is not installed")
        assert path is not None, f"{name} is not installed"
        return path

    return find
