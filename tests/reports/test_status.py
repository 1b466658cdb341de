"""What `watch` says of a live run, and how much it reads for that."""

import re
import struct

import pytest
import torch
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.reports import overview
from event_recorder.reports.status import Status
from event_recorder.runtime.rows import write_pending
from event_recorder.runtime.stream import Site
from event_recorder.storage import writer
from event_recorder.storage.read import pieces
from event_recorder.storage.read.query import Query
from event_recorder.trace.wording import number
from tests.support import idle


@pytest.fixture(autouse=True)
def _small_journals(monkeypatch):
    monkeypatch.setattr(writer, "JOURNAL_BYTES", 64 << 10)
    monkeypatch.setattr(writer, "JOURNALS_PER_PART", 3)


def said(lines):
    return "\n".join(" ".join([line.title, *line.text.split()]) for line in lines)


def scorer(trainer):
    evaluator = Engine(idle)
    evaluator.add_event_handler(Events.STARTED, lambda: evaluator.state.metrics.update(score=trainer.state.iteration))
    return evaluator


def test_a_refresh_reads_no_more_late_in_a_run_than_early(recording, monkeypatch):
    reads = []

    def count(owner, name, size):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: reads.append(size(*args)) or original(*args))

    count(Query, "__call__", lambda _, piece: ("memory" if isinstance(piece, pieces.JournalPiece) else "disk", piece))
    count(pieces, "frames_of", lambda _: ("parts", None))
    trainer, status, costs = Engine(idle), Status(recording), []
    evaluator, data = scorer(trainer), range(2)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(data))

    @trainer.on(Events.ITERATION_COMPLETED(once=[6000, 24_000]))
    def look():
        status.look()
        reads.clear()
        text = said(status.look())
        kinds = [kind for kind, _ in reads]
        assert "disk" not in kinds
        costs.append((kinds.count("parts"), sum(piece.num_rows for _, piece in reads if piece)))
        iteration = trainer.state.iteration
        assert f"epoch {iteration // 20:,} of 1,200, iteration {iteration:,} of 24,000" in text
        assert re.findall(r"Metric (.*?) [▁-█]", text) == [f"evaluator: score {iteration - 20}"]

    trainer.run(range(20), 1200)
    early, late = costs
    # Reading it all would cost four times as much. How full the open journal and part are accounts for up to twice.
    assert late[0] < 3 * early[0]
    assert late[1] < 3 * early[1]


def test_the_numbers_are_those_of_show_long_after_an_incident_and_deep_in_an_evaluation(recording, cli):
    weight = torch.nn.Parameter(torch.tensor(3.0))
    optimizer = torch.optim.SGD([weight], 1e-4)

    def step(engine, batch):
        loss = weight**2 + 1000 * (batch == 50)
        (loss / 4).backward()
        if batch % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.999
        return {"nll": loss.item()}

    trainer, seen = Engine(step), []
    evaluator = scorer(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(range(5000 * trainer.state.epoch - 4999)))

    @evaluator.on(Events.ITERATION_COMPLETED(once=5000))
    def look():
        seen.extend([said(Status(recording).look()), overview.summarise(recording)[0]])
        seen.extend([cli("where", recording.path)[1], recording.show()])
        trainer.terminate()

    data = iter(range(10_000))
    trainer.run(data, 4, epoch_length=400)
    text, summary, where, show = seen
    norm = er.analysis.iterations(recording).grad_norm.iloc[-1]
    for expected in (
        f"Loss trainer: nll {number(summary['losses'][0]['last'])} ",
        f"Rate SGD {number(summary['learning_rates'][0]['last'])} ",
        f"Gradient trainer: norm {number(norm)} ",
        "Metric evaluator: score 400",
        f"Incident trainer, iteration 51: {summary['incidents'][0]['text']}",
        "Where rank 0: alive; evaluator, epoch 1, iteration 5000",
    ):
        assert expected in text
    assert summary["incidents"][0]["value"] > 1000
    progress = re.search(r"trainer, epoch 2 of 4, iteration 800 of 1,600, .* per iteration, about .* left", text)[0]
    assert progress in where
    assert progress in show


def test_a_loss_that_is_still_on_its_way_from_a_device_is_not_nan(recording):
    weight = torch.nn.Parameter(torch.tensor(3.0))
    trainer, seen = Engine(lambda engine, batch: seen.append(late_loss())), []

    def late_loss():
        (weight * 2).backward()
        row = write_pending(Site("objectives", {"location": "train.py:1"}))
        text = said(Status(recording).look())
        row.fill(struct.pack("<d", 1))
        return text

    trainer.run(range(1))
    assert re.findall(r"Loss .* (\S+)", seen[0]) == ["6"]
