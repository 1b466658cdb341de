"""`trace --last` and `trace --follow`. tests/trace has the lines themselves."""

import re
import struct

import pytest
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.reports import trace as tracing
from event_recorder.runtime.rows import write_pending
from event_recorder.runtime.stream import Site
from event_recorder.storage import writer
from event_recorder.storage.read.query import Query
from tests.support import idle, recorded, validated_training


@pytest.fixture
def ends_read(monkeypatch):
    """The last iteration of each piece of `events` that is read, from a recording with many small pieces."""
    monkeypatch.setattr(writer, "JOURNAL_BYTES", 64 << 10)
    monkeypatch.setattr(writer, "JOURNALS_PER_PART", 3)
    last_iterations, read = [], Query.__call__

    def note(query, piece):
        if query._name == "events":
            last_iterations.append(max(read(Query("events", ["iteration"], None), piece)["iteration"].to_pylist()))
        return read(query, piece)

    monkeypatch.setattr(Query, "__call__", note)
    return last_iterations


def iterations_in(text):
    return [
        int(number) for number in re.findall(r"ITERATION_STARTED  (?:trainer|engine), epoch \d+, iteration (\d+)", text)
    ]


def test_the_last_iterations_are_shown_whole_with_what_follows_them(cli):
    recording = recorded(validated_training)
    text = cli("trace", recording.path, "--last", 3)[1]
    assert iterations_in(text) == [14, 15, 16]
    assert text.count("SGD step") == 3
    assert text.count("Accuracy.completed") == 1
    assert text.splitlines()[-1].startswith("COMPLETED  trainer")
    assert iterations_in(recording.trace(last=1000)) == list(range(1, 17))
    assert "must be 1 or more" in cli("trace", recording.path, "--last", 0)[2]
    assert "cannot go with --follow" in cli("trace", recording.path, "--follow", "--json")[2]


def test_the_last_iterations_are_read_without_the_pieces_before_them(ends_read):
    recording = recorded(Engine(idle).run, range(12_000), level="events")
    assert iterations_in(recording.trace(last=900)) == list(range(11_101, 12_001))
    assert min(ends_read) >= 11_101


def followed(trainer, length, period, **options):
    """The lines of each look, taken from inside a handler every so many iterations, and once at the end."""
    looks, traces = [], []

    def look():
        (reader,) = recording.each_process()
        traces[:] = traces or [tracing.ProcessTrace(reader, **options)]
        looks.append(list(traces[0].new_lines(reader, follow=True)))

    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=period), look)
    with er.record() as recording:
        trainer.run(range(length))
    look()
    return recording, looks


def test_following_gives_every_row_once_and_reads_only_the_new_ones(ends_read):
    trainer = Engine(idle)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2400), ends_read.clear)
    recording, looks = followed(trainer, 2400, 300, fold=False)
    assert min(ends_read) >= 2100
    assert [line for look in looks for line in look] == recording.trace(all=True).split("\n")
    assert iterations_in("\n".join(looks[3])) == list(range(901, 1201))


def test_a_look_shows_what_folding_held_back():
    _, looks = followed(Engine(idle), 30, 10)
    assert looks[1][0] == "... iterations 11-19 (x 9) like iteration 1"
    assert "look  (test_trace.py" in looks[1][-1]


def test_following_waits_for_numbers_that_come_late():
    rows = []

    def step(engine, batch):
        if rows:
            rows.pop().fill(struct.pack("<d", 0.25))
        if batch < 2:
            rows.append(write_pending(Site("metrics", {"name": "late"})))

    _, looks = followed(Engine(step), 3, 1, fold=False)
    assert [[line.strip() for line in look if "late" in line] for look in looks] == [
        [],
        ["metrics  late 0.25"],
        ["metrics  late 0.25"],
        [],
    ]


def test_following_ends_with_the_run(cli):
    recording = recorded(validated_training)
    assert cli("trace", recording.path, "--follow") == cli("trace", recording.path)
