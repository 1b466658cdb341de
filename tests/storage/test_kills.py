"""A dead process loses nothing."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import event_recorder as er
from event_recorder.schema import TABLES
from event_recorder.storage.read.processes import Process
from event_recorder.views.where import where
from tests.support import TRAINING, posix_only, rows

#: With journals this small, most of a victim's time goes to writing parts. Its witness is a file with a byte for each
#: step and handler that has begun. Where it can, it forks for each line of its input, so that torch is imported once.
VICTIMS = """
import os, sys
import pyarrow.parquet
from ignite.engine import Engine, Events
import event_recorder as er
import event_recorder.recording
from event_recorder.storage import writer
writer.JOURNAL_BYTES, writer.JOURNALS_PER_PART = 64 << 10, 3

def train(folder):
    witness = os.open(folder + ".witness", os.O_CREAT | os.O_WRONLY)
    evaluator = Engine(lambda engine, batch: os.write(witness, b"s"))
    trainer = Engine(lambda engine, batch: os.write(witness, b"s"))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: os.write(witness, b"h"))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: (os.write(witness, b"h"), evaluator.run(range(400))))
    trainer.add_event_handler(Events.STARTED, lambda: (os.write(witness, b"h"), print(os.getpid(), flush=True)))
    with er.record(folder):
        trainer.run(range(300), max_epochs=10**9)

with er.record():  # what the first recording imports
    Engine(lambda engine, batch: None).run([0])
for line in sys.stdin:
    if not hasattr(os, "fork") or (pid := os.fork()) == 0:
        train(line.strip())
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV] if os.name == "posix" else [signal.SIGTERM]


class Victims:
    def __init__(self):
        self._parent = None

    @contextmanager
    def training(self, folder, number=SIGNALS[0]):
        """A process trains during the block, and is killed at its end. On Windows that is `TerminateProcess`."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"IGNITE_DEV_DEBUG_STRICT": "1"}
        self._parent = self._parent or subprocess.Popen([sys.executable, "-c", VICTIMS], env=environment, **pipes)
        print(folder, file=self._parent.stdin, flush=True)
        pid = int(self._parent.stdout.readline())
        assert pid > 1, "the victim died by itself"
        try:
            yield
        finally:
            os.kill(pid, number)
            status = -int(self._parent.stdout.readline()) if hasattr(os, "fork") else self.close()
        assert status == number

    def close(self):
        parent, self._parent = self._parent, None
        if parent is None:
            return None
        parent.communicate()
        return parent.returncode


@pytest.fixture(scope="module")
def victims():
    victims = Victims()
    yield victims
    victims.close()


def assert_each_seq_once(recording):
    now = recording.pinned()
    seqs = np.sort(np.concatenate([now.arrow(table, ["seq"])["seq"].to_numpy() for table in TABLES]))
    assert (seqs == np.arange(len(seqs))).all()


def assert_nothing_lost(folder, cli):
    recording = er.load(folder)
    steps, handlers = recording.steps.assign(mark="s"), recording.handlers.assign(mark="h")
    calls = pd.concat([steps, handlers]).sort_values("seq")
    recorded, witnessed = "".join(calls.mark), folder.with_suffix(".witness").read_text()
    # The last call may have begun without reaching its first line.
    assert witnessed == recorded or (witnessed == recorded[:-1] and calls.status.iloc[-1] == "unfinished")
    assert set(calls.status[:-1]) <= {"ran", "unfinished"}
    assert (calls.status == "unfinished").sum() <= 2
    assert_each_seq_once(recording)

    place = where(recording)
    with mock.patch.object(Process, "position", return_value=None):
        assert where(recording) == place, "the tables tell another place than the last journal"
    assert cli("compact", folder)[0] == 0
    plain = pd.read_parquet(recording.path / "steps").sort_values("seq")
    assert rows(plain, "seq", "status") == rows(steps, "seq", "status")
    assert [path.suffix for path in (recording.path / "_journals").iterdir()] == [".lock"]
    assert where(er.load(folder)) == place


@pytest.mark.filterwarnings("error::event_recorder.RecordingWarning")
def test_a_kill_at_any_moment_neither_loses_nor_doubles_a_row(victims, tmp_path, request, cli):
    chance = random.Random(0)
    for kill in range(request.config.getoption("--kills")):
        with victims.training(tmp_path / str(kill), chance.choice(SIGNALS)):
            time.sleep(chance.uniform(0, 0.25))
        assert_nothing_lost(tmp_path / str(kill), cli)


@pytest.mark.filterwarnings("error::event_recorder.RecordingWarning")
def test_readers_here_and_on_another_host_see_each_row_once_and_harm_nothing(victims, tmp_path, cli, another_host):
    folder = tmp_path / "runs"
    with victims.training(folder):
        assert [process.state for process in er.load(folder).processes()] == ["alive"]
        assert_each_seq_once(er.load(folder))
        with another_host():
            assert_each_seq_once(er.load(folder))
            assert "Kept the journals of 1 process" in cli("compact", folder)[1]
    assert_nothing_lost(folder, cli)


@pytest.mark.parametrize(
    ("death", "status"), [("os._exit(7)", 7), pytest.param("import ctypes; ctypes.string_at(0)", -11, marks=posix_only)]
)
def test_calls_in_flight_are_unfinished(script, tmp_path, cli, death, status):
    source = f"""
evaluator = Engine(lambda engine, batch: exec({death!r}) if batch == 2 else None)
@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    evaluator.run(range(5))
trainer.run(loader)
"""
    script(TRAINING + source, status=status)
    recording = er.load(tmp_path / "ignite_debug")
    assert rows(recording.handlers, "handler", "status", "duration_ns") == [("validate", "unfinished", None)]
    assert rows(recording.steps, "status") == ["ran"] * 12 + ["unfinished"]
    assert len(recording.grad_stats) == 40
    assert "dead; evaluator, epoch 1, iteration 3, inside handler validate (" in cli("where", recording.path)[1]
    assert "killed" in cli("show", recording.path)[1]
