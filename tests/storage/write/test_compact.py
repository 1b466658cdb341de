"""`compact` gives other tools every row once, wherever it is stopped, and leaves a live writer its files."""

import itertools
import json
import shutil
import socket
from pathlib import Path

import pandas as pd
import pytest
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.write.compact import compact
from tests.support import idle, rows

KILLED = Path(__file__).parents[2] / "data" / "format1-killed"

pytestmark = pytest.mark.filterwarnings("error::event_recorder.RecordingWarning")


def plain_iterations(run):
    return sorted(pd.read_parquet(run / "steps").iteration)


def from_this_host(run, **changes):
    (path,) = run.glob("manifest-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": socket.gethostname()} | changes))
    return run


@pytest.fixture
def dead_run(three_journals_a_part, tmp_path):
    """The files of a process as a kill would leave them, with a finished part, an open one and a journal."""
    trainer = Engine(idle)

    @trainer.on(Events.ITERATION_COMPLETED(every=100))
    def copy():
        if list(recording.path.glob("steps/*.parquet")) and list(recording.path.glob("_journals/*.steps.open")):
            shutil.copytree(recording.path, tmp_path / "dead")
            trainer.terminate()

    with er.record(tmp_path / "runs", level="events") as recording:
        trainer.run(range(10_000))
    return tmp_path / "dead"


@pytest.mark.parametrize("origin", ["this release", "the first release", "another host"])
def test_compact_can_be_stopped_at_any_rename_or_removal_and_repeated(origin, request, tmp_path, monkeypatch):
    original = request.getfixturevalue("dead_run") if origin == "this release" else KILLED
    expected = rows(er.load(original).steps, "seq", "status")

    class Killed(BaseException):
        pass

    for moment in itertools.count(0, 9 if origin == "this release" else 23):
        run = shutil.copytree(original, tmp_path / str(moment))
        folder = RunFolder(run if origin == "another host" else from_this_host(run))
        calls = itertools.count()

        def dying(operation, calls=calls, moment=moment):
            def until_killed(*arguments):
                if next(calls) >= moment:  # a dead process does not clean up either
                    raise Killed
                return operation(*arguments)

            return until_killed

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(Path, "unlink", dying(Path.unlink))
            try:
                compact(folder)
                break
            except Killed:
                pass
        assert rows(er.load(run).steps, "seq", "status") == expected
        compact(folder)
        assert rows(er.load(run).steps, "seq", "status") == expected
        assert rows(pd.read_parquet(run / "steps").sort_values("seq"), "seq", "status") == expected
        assert bool(list(run.glob("_journals/*.journal"))) == (origin == "another host")
        assert not list(run.rglob("*.tmp"))
    assert moment > 0


@pytest.mark.parametrize("doubt", [{"boot_id": "another host of this name"}, {"locked": False}])
def test_the_journals_stay_unless_the_death_is_certain(tmp_path, doubt):
    run = from_this_host(shutil.copytree(KILLED, tmp_path / "run"), **doubt)
    assert len(compact(RunFolder(run)).copied_processes) == 1
    assert list(run.glob("_journals/*.journal"))


def test_compact_leaves_a_live_process_alone(recording, cli):
    Engine(idle).run(range(3))
    assert "Left 1 live process alone" in cli("compact", recording.path)[1]
    Engine(idle).run(range(3))
    assert len(recording.steps) == 6


def test_from_another_host_it_copies_and_the_writer_takes_the_copies_back(
    three_journals_a_part, another_host, tmp_path
):
    trainer = Engine(idle)

    @trainer.on(Events.ITERATION_COMPLETED(every=700))
    def compact_from_afar():
        with another_host():
            assert len(compact(RunFolder(recording.path)).copied_processes) == 1
        assert plain_iterations(recording.path) == list(range(1, trainer.state.iteration + 1))

    with er.record(tmp_path, level="events") as recording:
        trainer.run(range(2200))
    assert plain_iterations(recording.path) == list(range(1, 2201))
    assert not list(recording.path.rglob("*cop*"))
    assert recording.gaps() == []
