"""Every release opens the recordings in tests/data, whole. Add to them; never make them anew."""

import hashlib
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from ignite.engine import Engine

import event_recorder as er
from event_recorder.schema import TABLES
from event_recorder.storage.reader import Reader
from tests.support import idle, rows

DATA = Path(__file__).parents[2] / "data"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["format1-finished", "format1-killed"])
def test_a_released_format_opens_whole(name, tmp_path, cli):
    expected = json.loads((DATA / f"{name}.json").read_text())
    run = shutil.copytree(DATA / name, tmp_path / name)
    for _ in ("as it was left", "compacted"):
        recording = er.load(run)
        for table, stored in expected.items():
            found = recording.arrow(table, list(stored))
            found = found.set_column(3, "timestamp", found["timestamp"].cast("int64"))
            assert json.dumps(found.to_pydict()) == json.dumps(stored), table
        assert [cli(command, run)[0] for command in ("show", "trace", "where", "graph", "compact")] == [0] * 5


@pytest.mark.filterwarnings("error::event_recorder.RecordingWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["format1-all-finished", "format1-all-killed"])
def test_every_table_of_format_1_stays_readable_under_its_name(name, tmp_path, cli):
    """The digests are of each table's values and types, as the release that wrote the recording read them."""
    shutil.unpack_archive(DATA / f"{name}.tar.xz", tmp_path)
    run = tmp_path / name
    for _ in ("as it was left", "compacted"):
        recording = er.load(run)
        for table, stored in json.loads((DATA / f"{name}.json").read_text()).items():
            found = recording.arrow(table, stored["columns"].split())
            found = found.set_column(3, "timestamp", found["timestamp"].cast("int64"))
            content = json.dumps([found.to_pydict(), list(map(str, found.schema.types))])
            assert len(found) == len(getattr(recording, table)) == stored["rows"], table
            assert hashlib.sha256(content.encode()).hexdigest()[:16] == stored["sha256"], table
        assert "accuracy" in cli("show", run)[1]
        assert "step step" in cli("trace", run)[1]
        assert "swallowed-exception" in cli("check", run)[1]
        assert cli("report", run, "-o", tmp_path / "report.html")[0] == 0
        assert cli("compact", run)[0] == 0


def test_the_killed_recording_ends_inside_a_step():
    assert rows(er.load(DATA / "format1-killed").steps.tail(1), "engine", "status") == [("evaluator", "unfinished")]


def test_a_newer_format_is_refused_in_one_line(tmp_path, cli):
    run = shutil.copytree(DATA / "format1-finished", tmp_path / "run")
    (manifest,) = run.glob("manifest-*.json")
    manifest.write_text(json.dumps({"format_version": 99}))
    for command in ("show", "list", "check", "compact"):
        status, out, err = cli(command, run)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert "format version 99, newer" in err


def test_newer_columns_are_null_and_newer_tables_empty(tmp_path):
    run = shutil.copytree(DATA / "format1-finished", tmp_path / "run")
    (part,) = (run / "steps").iterdir()
    pq.write_table(pq.read_table(part).drop_columns("function"), part)
    shutil.rmtree(run / "errors")
    recording = er.load(run)
    assert set(rows(recording.steps, "function")) == {None}
    assert recording.errors.empty


def test_a_recording_says_which_tables_it_could_have_had(recording):
    Engine(idle).run([0])
    old, new = Reader(DATA / "format1-finished"), Reader(recording.path)
    assert [old.could_have(*name) for name in (["errors"], ["errors", "seq"], ["errors", "type"])] == [True] * 3
    assert [old.could_have(*name) for name in (["blind_spots"], ["backward_calls", "function"])] == [False] * 2
    assert all(new.could_have(name, column.name) for name, table in TABLES.items() for column in table.columns)
