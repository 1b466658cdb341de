"""A signal handler may run at any point inside the writer. It may raise, and it may write rows of its own."""

import itertools
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest

from event_recorder.settings import Settings
from event_recorder.storage import writer
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.journal import records
from event_recorder.storage.launch import joining
from event_recorder.storage.reader import Reader

STORAGE = Path(writer.__file__).parent
#: Decoding changes nothing, so one point inside it is as good as another.
FILES = {str(path) for pattern in ("*.py", "write/*.py") for path in STORAGE.glob(pattern)}
EVENTS = records.with_json(0, 1, records.DECLARE, {"table": "events", "rows": []})

pytestmark = pytest.mark.filterwarnings("error::event_recorder.RecordingWarning")


class Rows:
    """Writes numbered rows, each of which nearly fills a journal."""

    def __init__(self, path):
        path.mkdir(exist_ok=True)
        self.path, self.numbers, self.written, self.cut_short = path, itertools.count(), [], set()
        self.writer = writer.Writer(RunFolder(path), joining.describe_process(Settings(), "f"), lambda: EVENTS, None)

    def write(self, size=70_000):
        name = str(next(self.numbers))
        record = records.with_json(1.0, 1, records.ROW, {"event": name, "comment": "x" * size})
        self.cut_short.add(name)
        self.writer.append(record)
        self.cut_short.remove(name)
        self.written.append(name)

    def rotate(self):
        """Write until a new journal has been begun."""
        journals = self.writer.folder.journals(self.writer.manifest.process)
        while self.writer.folder.journals(self.writer.manifest.process) == journals:
            self.write()

    def assert_each_once(self, found):
        """A row whose own writing was interrupted may be there or not."""
        assert sorted(found.seq) == list(range(len(found)))
        assert found.event.is_unique
        assert set(found.event) - self.cut_short == set(self.written)


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(writer, "JOURNAL_BYTES", 1)


@pytest.fixture
def on_signal():
    previous = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, previous)


def signalled(action, point):
    """Returns whether the action got as far as that point, and what it raised."""
    points, reached = itertools.count(), []

    def profile(frame, event, argument):
        # Python handles signals as a function begins, and after a call into C.
        if event in ("call", "c_return") and frame.f_code.co_filename in FILES and next(points) == point:
            reached.append(point)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        action()
    except BaseException as error:
        return bool(reached), type(error)
    finally:
        sys.setprofile(None)
    return bool(reached), None


def raising(kinds):
    """A handler that raises what the writer also expects from files, so that it could be mistaken for that."""

    def handler(number, frame):
        raise kinds[-1]

    return handler


def each_kind():
    return itertools.cycle([PermissionError, FileNotFoundError, ValueError, KeyboardInterrupt, FileExistsError])


@pytest.mark.parametrize("part_bytes", [1, 300_000], ids=["a part for each journal", "for several"])
def test_an_exception_during_a_rotation_reaches_the_user_and_loses_no_row(tmp_path, on_signal, monkeypatch, part_bytes):
    monkeypatch.setattr(writer, "JOURNALS_PER_PART", part_bytes)
    rows, kinds = Rows(tmp_path), []
    on_signal(raising(kinds))
    for point, kind in enumerate(each_kind()):
        kinds.append(kind)
        reached, raised = signalled(rows.rotate, point)
        if not reached and point > 200:
            break
        assert raised is (kind if reached else None), point
        if point % 40 == 0:  # as it would be after a kill
            rows.assert_each_once(Reader(tmp_path).table("events", ["seq", "event"]))
        rows.write(1)
    rows.writer.close("finished")
    rows.assert_each_once(pd.read_parquet(tmp_path / "events", columns=["seq", "event"]))
    assert Reader(tmp_path).gaps() == []
    assert not list((tmp_path / "_journals").glob("[!.]*"))


def test_a_handler_that_writes_rows_during_a_rotation_loses_none(tmp_path, on_signal):
    rows = Rows(tmp_path)
    on_signal(lambda number, frame: rows.write())
    for point in range(0, 300, 5):
        assert signalled(rows.rotate, point)[1] is None
    rows.writer.close("finished")
    assert not rows.cut_short
    rows.assert_each_once(Reader(tmp_path).table("events", ["seq", "event"]))


def test_an_exception_during_the_close_reaches_the_user_and_the_recording_is_finished(tmp_path, on_signal):
    kinds = []
    on_signal(raising(kinds))
    for point, kind in zip(range(1, 1000, 23), each_kind(), strict=False):
        kinds.append(kind)
        rows = Rows(tmp_path / str(point))
        rows.write(1)
        reached, raised = signalled(lambda rows=rows: rows.writer.close("finished"), point)
        assert raised is (kind if reached else None), point
        rows.assert_each_once(pd.read_parquet(rows.path / "events", columns=["seq", "event"]))
        assert [(each.state, each.manifest.incomplete) for each in Reader(rows.path).processes()] == [("ended", "")]
