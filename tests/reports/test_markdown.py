"""The Markdown report, and what the page shares with it."""

import re
import shlex
import time

import pytest
from ignite.engine import Engine, Events
from markdown_it import MarkdownIt

import event_recorder as er
from event_recorder.cli.parser import parse
from event_recorder.runtime.rows import write_row
from tests.reports.hostile import HOSTILE, hostile_run
from tests.support import idle, recorded

SCRIPT = """\
import torch
from ignite.engine import Events, create_supervised_trainer
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
x = torch.rand(160, 4)
x[133] = 500
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, weight_decay=0.125)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7)
trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
def upload():
    raise OSError("refused: https://me:hunter2@example.com/x")
trainer.add_event_handler(Events.COMPLETED, upload)
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
trainer.run(DataLoader(TensorDataset(x, x[:, :1] + 1), 4), 2)
"""


def sections_of(text):
    """The blocks by their headings, as a Markdown parser finds them."""
    tokens = MarkdownIt().parse(text)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.tag == "h2" and token.nesting == 1]
    return dict(zip(titles, [token.content for token in tokens if token.type == "fence"], strict=True))


def test_a_crashed_run_is_handed_over_whole(script, cli, tmp_path):
    script(SCRIPT, "--token", "hunter2", status=1)
    recording = er.load(tmp_path / "ignite_debug")
    assert cli("report", recording.path, "-o", tmp_path / "run.MD")[0] == 0
    text = (tmp_path / "run.MD").read_text()
    sections = {title: " ".join(block.split()) for title, block in sections_of(text).items()}
    for title, expected in (
        ("Outcome", "Outcome failed"),
        ("Traceback", 'File "train.py", line 12, in upload'),
        ("Traceback", 'File "ignite/engine/engine.py"'),
        ("Findings", "> raise OSError("),
        ("Incidents", "train.py:15 trainer.run(DataLoader("),
        ("Incidents", "samples 132, 133, 134, 135"),
        ("Incidents", "Samples that were in 2 of trainer's incidents: 132, 133, 134, 135"),
        ("Curves", "Rate SGD 8: 1e-06, 16: 1e-06"),
        ("Batches (of the detailed steps, where finite)", ".. 500 batch means"),
        ("Handlers, in the order of calling", "<lambda> 2 calls train.py:14 COMPLETED upload 1 call train.py:13"),
        ("The first step of the first engine", "model Linear float32[4, 1]"),
        ("The end of the trace", "upload (train.py:13) !! OSError"),
        ("Settings and versions", "weight_decay=0.125"),
        ("Settings and versions", "step_size=7"),
        ("Not seen", "a run raised"),
    ):
        assert expected in sections[title]
    assert sections["Learning"] in " ".join(recording.show().split())
    for private in (str(tmp_path), "site-packages", "<event_recorder", "hunter2"):
        assert private not in text

    *commands, saving = sections_of(text)["To dig further"].splitlines()
    assert "IGNITE_DEV_DEBUG_SAVE=incidents" in saving
    for words in (shlex.split(command, comments=True) for command in commands):
        parse(words[1:])
        assert tmp_path / words[2] == recording.path

    page = str(recording.report())
    assert page.count("a run raised") == 1
    assert "in upload" in page.partition("<details open><summary>Traceback")[2].partition("</details>")[0]
    assert "!! OSError" in page.partition("<details open><summary>The end of the trace")[2].partition("</details>")[0]


def test_users_text_stays_text_and_the_file_stays_short(tmp_path):
    def noisy_run():
        hostile_run()
        trainer = Engine(idle)
        for number in range(150):
            name = f"\n```\n# Title {number} \x1b[2J ````` {'语' * 100}"
            trainer.add_event_handler(Events.COMPLETED, type(name, (), {"__call__": lambda self: None})())
        trainer.run(range(3))

    text = recorded(noisy_run).report(tmp_path / "run.md")
    assert 30_000 < (tmp_path / "run.md").stat().st_size < 40_000
    assert "\x1b" not in text
    sections = sections_of(text)
    assert not any("Title" in title for title in sections)
    assert list(sections)[-1] == "To dig further"
    assert HOSTILE in sections["Learning"]
    assert re.search(r"\[\d+ lines left out\]", sections["Handlers, in the order of calling"])


def test_a_call_that_stalled_once_is_named(steady_clock, tmp_path):
    trainer = Engine(lambda engine, batch: time.sleep(2 if batch == 6 else 0.01))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(0.001))
    trainer.add_event_handler(Events.COMPLETED, lambda: time.sleep(1))
    sections = sections_of(recorded(trainer.run, range(20)).report(tmp_path / "run.md"))
    assert "lambda" not in sections["Slowest single calls"]
    assert "1 far slower: 2.00 s at iteration 7" in sections["Slowest single calls"]


@pytest.mark.parametrize("is_checked", [True, False])
def test_what_was_not_seen_is_said_once(is_checked, monkeypatch, tmp_path):
    trainer = Engine(idle)
    trainer.add_event_handler(Events.STARTED, lambda: write_row("blind_spots", {"what": "gnomes", "reason": "shy"}))
    recording = recorded(trainer.run, range(3))
    if not is_checked:
        monkeypatch.setattr("event_recorder.reports.overview.MOST_ROWS_CHECKED", 0)
    assert recording.show().count("shy") == 1
    if is_checked:
        assert recording.report(tmp_path / "run.md").count("shy") == 1
