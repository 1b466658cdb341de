"""Full disks, deleted folders, size limits and damaged files."""

import shutil
import struct
import warnings
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.storage import writer
from event_recorder.storage.journal import records
from event_recorder.storage.journal.scan import scan
from event_recorder.storage.read.processes import read_journal
from tests.support import TRAINING, idle, posix_only, rows

KILLED = Path(__file__).parents[2] / "data" / "format1-killed"
JOURNAL = next(KILLED.glob("_journals/*.journal")).read_bytes()
USED = len(JOURNAL.rstrip(b"\0"))
LONG = "trainer.run(loader, 2)\nEngine(lambda e, b: b).run(range(30000))\nprint(model[0].weight.sum().item())\n"


@pytest.fixture
def small_journals(monkeypatch):
    monkeypatch.setattr(writer, "JOURNAL_BYTES", 1)


def test_calls_that_outlast_parts_are_kept_once_and_reading_does_not_disturb(small_journals, tmp_path):
    trainer, evaluator, seen = Engine(idle), Engine(idle), []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(range(3000)))

    @evaluator.on(Events.ITERATION_COMPLETED(every=1000))
    def look():
        seen.append((len(recording.steps), rows(recording.handlers.head(1), "status")))

    with er.record(tmp_path) as recording:
        trainer.run([0])
    assert seen == [(n + 1, ["unfinished"]) for n in (1000, 2000, 3000)]
    assert len(list((recording.path / "steps").iterdir())) > 3
    outer = recording.handlers.query("engine == 'trainer'")
    assert rows(outer, "status") == ["ran"]
    assert set(recording.steps.query("engine == 'evaluator'").parent_seq) == set(outer.seq)
    assert outer.duration_ns.sum() > recording.steps.duration_ns.sum()
    assert not list((recording.path / "_journals").iterdir())


@posix_only
def test_a_full_disk_gives_one_warning_and_what_was_written_stays(script, tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))\n"
    done = script(TRAINING + limit + LONG, STRICT="0")
    assert done.stdout == script(TRAINING + LONG, on=None).stdout
    assert done.stderr.count("warning") == 1
    with pytest.warns(er.RecordingWarning, match=r"incomplete: recording stopped after iteration \d.*too large"):
        recording = er.load(tmp_path / "ignite_debug")
    assert len(recording.grad_stats) == 80
    assert 100 < len(recording.steps) < 30000
    assert "not-checked" in [finding.kind for finding in recording.check()]


@posix_only
def test_a_deleted_folder_gives_one_warning(script, tmp_path):
    delete = "import shutil\ntrainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: shutil.rmtree('runs'))\n"
    done = script(TRAINING + delete + LONG, STRICT="0", DIR="runs")
    assert float(done.stdout)
    assert done.stderr.count("\n") == 1
    assert "warning: cannot go on recording" in done.stderr


def test_a_size_limit_keeps_the_beginning_and_the_end(script, tmp_path):
    source = """
        import pathlib
        from ignite.engine import Engine, Events
        trainer, sizes = Engine(lambda engine, batch: batch / 7), []
        @trainer.on(Events.ITERATION_COMPLETED(every=1000))
        def measure():
            sizes.append(sum(path.stat().st_size for path in pathlib.Path("ignite_debug").rglob("*")))
        trainer.run(range(25_000))
        print(max(sizes))
    """
    assert int(script(source, MAX_SIZE=" 1 mb").stdout) <= 1_000_000
    with pytest.warns(er.RecordingWarning, match=r"rows from iteration \d+ to \d+ were dropped"):
        recording = er.load(tmp_path / "ignite_debug")
    kept = rows(recording.steps, "iteration")
    assert (kept[:3], kept[-3:]) == ([1, 2, 3], [24_998, 24_999, 25_000])
    assert len(kept) < 20_000


@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_a_damaged_part_is_named_and_the_rest_loads(small_journals, tmp_path, harm):
    with er.record(tmp_path) as recording:
        Engine(idle).run(range(3000))
    part = sorted((recording.path / "steps").iterdir())[1]
    lost, content = len(pd.read_parquet(part)), bytearray(part.read_bytes())
    content[len(content) // 4 : len(content) // 3] = bytes(len(content) // 3 - len(content) // 4)
    part.unlink() if harm == "delete" else part.write_bytes(content[:100] if harm == "truncate" else content)
    with pytest.warns(er.RecordingWarning, match=part.name):
        steps = er.load(tmp_path).steps
    assert len(steps) == 3000 - lost


def test_a_truncated_journal_is_named_and_its_beginning_loads(tmp_path, cli):
    run = shutil.copytree(KILLED, tmp_path / "run")
    whole = rows(er.load(run).events, "seq", "event")
    (journal,) = run.glob("_journals/*.journal")
    journal.write_bytes(JOURNAL[: USED * 4 // 5])
    for _ in ("as it was left", "compacted"):
        with pytest.warns(er.RecordingWarning, match=journal.name):
            found = rows(er.load(run).events, "seq", "event")
        assert 0 < len(found) < len(whole)
        assert found == whole[: len(found)]
        assert cli("compact", run)[0] == 0


@pytest.mark.parametrize("free", range(4))
def test_a_journal_that_is_full_or_nearly_so_is_not_damaged(free):
    whole = scan(JOURNAL)
    end = len(records.MAGIC) + int(whole.cell[-1]) * records.CELL + len(whole.raw(-1))
    found = scan(JOURNAL[: end + free * records.CELL])
    assert (found.damage, len(found.cell)) == (None, len(whole.cell))


def test_an_absurd_length_is_refused():
    for at in scan(JOURNAL).cell[[0, 5]] * records.CELL + len(records.MAGIC) + records.CELL:
        assert read_journal(JOURNAL[:at] + struct.pack("<I", 2**32 - 1) + JOURNAL[at + 4 :], last=True).damage


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, USED), st.binary(min_size=1, max_size=24)), min_size=1, max_size=4))
def test_no_bytes_make_the_journal_reader_raise_or_invent_rows(edits):
    content = bytearray(JOURNAL)
    for at, noise in edits:
        content[at : at + len(noise)] = noise
    found = read_journal(bytes(content), last=True)
    assert found.damage or found.tables
    assert sum(map(len, found.tables.values())) <= USED // 8


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["steps", "grad_stats", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["table", "rows", "epoch"]), inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(records.ROW, records.HEADER), json_values), max_size=3))
def test_nor_do_records_with_good_checksums_and_bad_contents(extras):
    end = -(-(USED - len(records.MAGIC)) // records.CELL) * records.CELL + len(records.MAGIC)
    added = b"".join(records.with_json(1.0, site, op, value) for site, op, value in extras)
    found = read_journal(JOURNAL[:end] + added + JOURNAL[end:], last=True)
    assert found.damage or len(found.tables["steps"])


@posix_only
def test_a_deleted_working_directory_is_no_matter(script, tmp_path):
    leave = "os.mkdir('gone')\nos.chdir('gone')\nos.rmdir('../gone')\n"
    done = script(TRAINING + leave + "trainer.run(loader)", DIR=tmp_path / "runs")
    assert done.stderr.startswith(f"event-recorder: recorded in {tmp_path}/runs/")
    assert done.stderr.count("\n") == 1
    assert len(er.load(tmp_path / "runs").steps) == 10


@pytest.fixture(scope="module")
def long_part(tmp_path_factory):
    """A run whose steps lie in one part of several row groups."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "FIRST_JOURNAL_BYTES", 1)
        with er.record(tmp_path_factory.mktemp("runs"), level="events") as recording:
            Engine(idle).run(range(2000))
    (part,) = (recording.path / "steps").iterdir()
    assert pq.read_metadata(part).num_row_groups > 2
    return part, part.read_bytes()


def steps_with(part, content):
    part.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iterations = er.load(part.parent.parent).steps.iteration.tolist()
    return iterations, " ".join(str(warning.message) for warning in caught)


def test_a_part_without_its_end_keeps_its_whole_row_groups(long_part):
    part, content = long_part
    iterations, said = steps_with(part, content[:-5])
    assert (iterations, part.name in said) == (list(range(1, 2001)), True)
    iterations, said = steps_with(part, content[: len(content) // 2])
    assert 0 < len(iterations) < 2000
    assert (iterations, part.name in said) == (list(range(1, len(iterations) + 1)), True)


@pytest.mark.parametrize("name", [b"ite\xb7ation", b"iterasion"])
def test_a_footer_with_a_garbled_name_is_noticed(long_part, name):
    part, content = long_part
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    iterations, said = steps_with(part, content[:footer] + content[footer:].replace(b"iteration", name, 1))
    assert (iterations, part.name in said) == (list(range(1, 2001)), True)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 6000), st.integers(0, 255)), min_size=1, max_size=3))
def test_no_damage_to_a_footer_raises(long_part, edits):
    part, content = long_part[0], bytearray(long_part[1])
    for from_end, value in edits:
        content[-from_end] = value
    iterations, said = steps_with(part, content)
    assert len(iterations) == 2000 or part.name in said


@posix_only
def test_a_run_that_outlives_a_full_disk_has_ended(script, tmp_path):
    source = """
        import resource, signal
        from ignite.engine import Engine
        Engine(lambda engine, batch: batch).run([0])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
        Engine(lambda engine, batch: batch).run(range(20_000))
    """
    script(source, STRICT=0)
    with pytest.warns(er.RecordingWarning, match="incomplete"):
        assert [process.state for process in er.load(tmp_path / "ignite_debug").processes()] == ["ended"]
