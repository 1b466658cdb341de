"""Parts that grow, and Windows' rule that an open file can be neither renamed nor removed."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.storage import files, writer
from event_recorder.storage.write import archive
from tests.support import idle, rows

pytestmark = pytest.mark.filterwarnings("error::event_recorder.RecordingWarning")
ALL = list(range(1, 3001))


def row_groups(recording):
    return [pq.read_metadata(part).num_row_groups for part in sorted((recording.path / "steps").iterdir())]


def test_journals_share_a_part_that_other_tools_read(three_journals_a_part, tmp_path):
    with er.record(tmp_path) as recording:
        Engine(idle).run(range(3000))
    assert set(row_groups(recording)[:-1]) == {3}
    assert rows(recording.steps, "iteration") == pd.read_parquet(recording.path / "steps").iteration.tolist() == ALL
    query = f"select count(*), sum(iteration) from '{recording.path}/steps/*.parquet' where iteration > 1000"
    assert duckdb.sql(query).fetchall() == [(2000, sum(ALL[1000:]))]
    assert rows(recording.table("steps", ["iteration"], [("iteration", "in", [7, 2999])]), "iteration") == [7, 2999]


def test_a_slow_run_finishes_its_parts_by_the_clock(tmp_path, monkeypatch):
    trainer = Engine(idle)
    monkeypatch.setattr(writer, "FIRST_JOURNAL_BYTES", 1)
    monkeypatch.setattr(archive, "monotonic", lambda: trainer.state.iteration / 1000 * archive.PART_SECONDS)
    with er.record(tmp_path) as recording:
        trainer.run(range(3000))
    assert len(row_groups(recording)) == 3


def test_a_pinned_reader_follows_an_open_part_to_its_table(three_journals_a_part, tmp_path):
    trainer, pinned = Engine(idle), []

    @trainer.on(Events.ITERATION_COMPLETED(every=250))
    def pin():
        pinned.append(recording.pinned())
        assert pinned[-1].row_count("steps") == trainer.state.iteration

    with er.record(tmp_path) as recording:
        trainer.run(range(3000))
    assert [rows(reader.table("steps"), "iteration") for reader in pinned] == [ALL[:n] for n in range(250, 3001, 250)]


@pytest.fixture
def windows_rules(monkeypatch):
    """On Windows they hold anyway."""
    monkeypatch.setattr(files, "_PAUSES_S", ())
    if sys.platform == "win32":
        return
    if sys.platform != "linux":
        pytest.skip("this needs /proc")

    def is_open(path):
        descriptors = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        return os.path.realpath(path) in descriptors  # a mapping keeps a descriptor too

    def refusing(operation):
        def unless_open(*paths):
            if any(map(is_open, paths)):
                raise PermissionError(13, "The file is being used by another process")
            return operation(*paths)

        return unless_open

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))


@pytest.mark.parametrize("until", [400, 2000, None], ids=["for a moment", "for long", "past the end"])
def test_a_reader_that_keeps_every_file_open_harms_nothing(three_journals_a_part, windows_rules, tmp_path, cli, until):
    trainer = Engine(idle)
    with ExitStack() as held:

        @trainer.on(Events.ITERATION_COMPLETED(every=400))
        def hold_or_let_go():
            for path in filter(Path.is_file, recording.path.rglob("*")):
                held.enter_context(path.open("rb"))
            assert recording.row_count("steps") == trainer.state.iteration
            if until is not None and trainer.state.iteration >= until:
                held.close()

        with er.record(tmp_path, level="events") as recording:
            trainer.run(range(3000))
    finished = er.load(tmp_path)
    assert rows(finished.steps, "iteration") == ALL
    assert set(rows(finished.handlers, "status")) == {"ran", "filtered"}
    assert ([process.state for process in finished.processes()], finished.gaps()) == (["ended"], [])
    if until is None:
        assert cli("compact", tmp_path)[0] == 0
    assert sorted(pd.read_parquet(finished.path / "steps").iteration) == ALL
    assert {path.suffix for path in (finished.path / "_journals").iterdir()} <= {".lock"}
