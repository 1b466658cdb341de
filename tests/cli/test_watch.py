"""`watch` as a user sees it: on a terminal and without one."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import event_recorder as er
from event_recorder.cli import watch
from event_recorder.reports.status import Status
from tests.support import TRAINING, posix_only

pytestmark = posix_only

#: At iteration 35 it says so, and waits in a handler for the file `go`.
WAITING = """
@trainer.on(Events.ITERATION_COMPLETED(once=35))
def upload():
    trainer.state.metrics["[red]\\x1b[2J"] = 7
@trainer.on(Events.ITERATION_COMPLETED(once=35))
def wait():
    if os.environ.get("RANK", "1") == "1":
        open("waiting", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
loader[4] = (loader[4][0], loader[4][1].clone())
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=30), lambda: loader[4][1].add_(1000).ndim)
trainer.run(loader, 4)
"""


@pytest.fixture
def waiting(tmp_path):
    """Calls a function that trains on another thread, and gives the recording once the training waits."""

    def start(train, *args, **options):
        training = pool.submit(train, *args, **options)
        while not (tmp_path / "waiting").exists():
            assert not training.done(), training.result()
            time.sleep(0.02)
        return er.load(tmp_path / "ignite_debug")

    with ThreadPoolExecutor(1) as pool:
        yield start
        (tmp_path / "go").touch()


def test_on_a_terminal_it_follows_a_run_to_its_kill(script, waiting):
    import pty

    recording = waiting(script, TRAINING + WAITING, status=-signal.SIGKILL)
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "50", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "event_recorder", "watch", recording.path]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as watcher:
        os.close(terminal)

        def read_until(text):
            drawn = b""
            while text.encode() not in drawn:
                drawn += os.read(screen, 1 << 16)
            assert b"\x1b[2J" not in drawn
            return " ".join(re.sub(r"\x1b\[[\d;?]*\w", "", drawn.decode(errors="replace")).split())

        try:
            live = read_until("checking")
            os.kill(recording.manifests[0].pid, signal.SIGKILL)
            end = read_until("Outcome")
            assert watcher.wait() == 0
        finally:
            watcher.kill()
            os.close(screen)
    for expected in (
        r"Progress trainer, epoch 4 of 4, iteration 35 of 40",
        r"Loss trainer: loss \S+ ▁+█ mean \S+ -> \S+ since iteration 1 ",
        r"Metric trainer: \[red\]\\x1b\[2J 7",
        r"Rate SGD 0.05 constant",
        r"Gradient trainer: norm",
        r"Time data \d+%, step \d+%",
        r"Memory [\d,]+ MB on the host",
        r"Incident trainer, iteration 35: the loss leapt",
    ):
        assert re.search(expected, live)
    assert "rank 0: dead; trainer, epoch 4, iteration 35, inside handler wait" in end
    assert "error: run-failed: killed" in end


def test_without_a_terminal_it_prints_progress_at_once_and_each_piece_of_news_once(
    script, waiting, cli, monkeypatch, tmp_path
):
    recording = waiting(script, TRAINING + WAITING)
    monkeypatch.setattr("event_recorder.views.progress._STALL_S", 0)
    monkeypatch.setattr("event_recorder.views.progress._STALL_ITERATIONS", 0)
    monkeypatch.setattr(watch, "_REFRESH_S", 0.1)
    looks, look = [], Status.look

    def look_and_go_on_at_the_fourth(status):
        looks.append(None)
        if len(looks) == 4:
            (tmp_path / "go").touch()
            while recording.processes()[0].state == "alive":
                time.sleep(0.02)
        return look(status)

    monkeypatch.setattr(Status, "look", look_and_go_on_at_the_fourth)
    status, out, err = cli("watch", recording.path)
    first, *others = out.splitlines()
    assert (status, err, "\x1b" in out) == (0, "", False)
    assert re.match(
        r"trainer, epoch 4 of 4, iteration 35 of 40, stalled for .*; loss \S+; .*; lr 0.05; norm \S+$", first
    )
    assert out.count("Stalled: rank 0: alive") == out.count("Incident: trainer, iteration 35:") == 1
    assert any(line.startswith("trainer, epoch 4 of 4, iteration 40 of 40") for line in others)
    assert others[-1] == "Outcome: completed"


def test_when_it_is_terminated_it_cleans_up_in_silence(script, waiting):
    recording = waiting(script, TRAINING + WAITING)
    command = [sys.executable, "-m", "event_recorder", "watch", recording.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        watcher.terminate()
        assert (watcher.communicate()[1], watcher.returncode) == (b"", 128 + signal.SIGTERM)


def test_of_two_ranks_it_names_the_one_that_hangs(job, waiting, monkeypatch):
    together = "torch.distributed.init_process_group('gloo')\nmodel = nn.parallel.DistributedDataParallel(model)\n"
    recording = waiting(job, TRAINING + together + WAITING)
    monkeypatch.setattr("event_recorder.views.progress._STALL_S", 0.5)
    monkeypatch.setattr("event_recorder.views.progress._STALL_ITERATIONS", 0)
    status, stalled = Status(recording), []
    for _ in range(100):
        time.sleep(0.3)
        stalled = [line.text for line in status.look() if line.title == "Stalled"]
        if len(stalled) == 3 and "backward" in stalled[0]:
            break
    assert stalled[0].startswith("rank 0: alive; trainer, epoch 4, iteration 36, inside step > backward for")
    assert stalled[1].startswith("rank 1: alive; trainer, epoch 4, iteration 35, inside handler wait")
    assert stalled[2].endswith("rank 1 (1 iteration behind).")
