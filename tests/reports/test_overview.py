"""What `show` says."""

import json
import re

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

import event_recorder as er
from event_recorder.reports.overview import summarise
from event_recorder.views.series import norm_series
from event_recorder.views.tables import each_process
from tests.support import needs_cpu_scaler, recorded, run_steps
from tests.workloads import adapter, gan


def scored(**metrics):
    """Three epochs of 20 iterations, whose loss counts down from 60."""
    trainer = Engine(lambda engine, batch: {"lr": 0.5, "total_loss": 61.0 - engine.state.iteration})

    @trainer.on(Events.EPOCH_COMPLETED)
    def score():
        trainer.state.metrics.update({name: values[trainer.state.epoch - 1] for name, values in metrics.items()})

    return recorded(trainer.run, range(20), 3)


def test_show_leads_with_losses_and_the_latest_and_best_metrics(cli):
    recording = scored(dice=[0.2, 0.9, 0.7], dice_loss=[0.8, 0.1, 0.3], q=[2, 3, 1], broken=[float("nan")] * 3)
    first_section = " ".join(recording.show().split("\n\n")[1].split())
    for expected in (
        "Learning Loss trainer: total_loss 60 -> 1 the first 6 steps average 57.5, the last 6 average 3.5",
        "Output trainer: lr 0.5 Metric",
        "dice latest 0.7 best 0.9 at iteration 40",
        "dice_loss latest 0.3 best 0.1 at iteration 40",
        "q latest 1 lowest 1 at iteration 60, highest 3 at iteration 40",
        "broken latest nan",
    ):
        assert expected in first_section

    summary = json.loads(cli("show", recording.path, "--json")[1])
    assert [(loss["name"], loss["first"], loss["last"]) for loss in summary["losses"]] == [("total_loss", 60, 1)]
    assert [(metric["last"], metric["best"], metric["best_iteration"]) for metric in summary["metrics"]] == [
        (0.7, 0.9, 40),
        (0.3, 0.1, 40),
        (1, None, None),
        (None, None, None),
    ]


def test_a_loss_that_broke_says_when():
    recording = recorded(Engine(lambda engine, batch: batch).run, [1.0, 2.0, float("inf"), 3.0])
    assert "1 -> 3  first non-finite at iteration 3" in recording.show()


def test_frozen_parameters_are_counted_and_groups_with_one_rate_are_one_line():
    text = recorded(adapter).show()
    assert "2 parameters over 10 steps, all finite; 3 more are frozen" in text
    assert "never had a gradient" not in text
    assert re.findall(r"Rate +(\S+) +(.*)", text) == [("SGD", "0.1 -> 0.03874")]


def test_two_models_are_told_apart():
    text = recorded(gan).show()
    assert re.findall(r"Rate +(Adam \S+) +(.*)", text) == [("Adam (D)", "0.004"), ("Adam (G)", "0.001")]
    assert re.search(r"largest norms: [DG]\.0\.", text)


@needs_cpu_scaler
def test_a_step_that_returns_nothing_has_the_loss_of_its_backward_pass_unscaled():
    weight = torch.nn.Parameter(torch.tensor(3.0))
    optimizer, scaler = torch.optim.SGD([weight], 0.25), torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        scaler.scale(weight**2).backward()
        scaler.step(optimizer)
        scaler.update()

    assert re.search(r"Loss .*backward at test_overview.py:\d+  9 -> 2.25\n", run_steps(step, 2).show())


def test_python_warnings_are_listed_once_at_the_users_line(script, tmp_path, cli):
    source = """\
        import torch, warnings
        from ignite.engine import Engine
        def step(engine, batch):
            torch.nn.functional.mse_loss(torch.zeros(2, 1), torch.zeros(2))
            warnings.warn("two\\nlines")
        trainer = Engine(step)
        trainer.run(range(3))
    """
    script(source)
    recording = er.load(tmp_path / "ignite_debug")
    assert recording.show().count("UserWarning") == 2
    assert "UserWarning  (train.py:4, trainer, iteration 1)\n    Using a target size" in recording.show()
    assert "    two lines\n" in recording.show()
    assert len(json.loads(cli("show", recording.path, "--json")[1])["warnings"]) == 2
    assert "Using a target size" in str(recording.report()).partition("Python warnings")[2].partition("<h2>")[0]


def test_a_reward_is_not_taken_for_the_loss():
    weight = torch.ones(1, requires_grad=True)
    player = Engine(lambda engine, batch: {"reward": 1.0})
    player.add_event_handler(Events.EPOCH_COMPLETED, lambda: (weight.sum() * player.state.epoch).backward())
    text = recorded(player.run, range(5), 3).show()
    assert re.findall(r"Loss +player: (.*?)  (.*)", re.sub(r":\d+", "", text)) == [
        ("backward at test_overview.py", "1 -> 3  only 3 steps have a value")
    ]


def test_the_checkpoints_that_were_kept_are_listed(recording, tmp_path):
    trainer = Engine(lambda engine, batch: None)
    scores = iter([0.5, 0.9, 0.1, 0.7])
    keep = Checkpoint({"model": torch.nn.Linear(1, 1)}, tmp_path, score_function=lambda _: next(scores), n_saved=2)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, keep)
    trainer.run(range(3), 4)
    assert re.findall(r"(\S+\.pt) +epoch \d, iteration (\d+) +score (\S+)", recording.show()) == [
        ("model_0.9000.pt", "6", "0.9"),
        ("model_0.7000.pt", "12", "0.7"),
    ]


@pytest.mark.parametrize("samples", [2, 20])
def test_a_loss_that_is_repeated_for_each_sample_is_one_loss(samples):
    trainer = Engine(lambda engine, loss: [{"label": float(number), "loss": loss} for number in range(samples)])
    assert re.findall(r"Loss +trainer: (.*)", recorded(trainer.run, [2.0, 0.5]).show()) == ["loss  2 -> 0.5"]


def test_the_traceback_of_a_failure_is_printed_without_the_recorders_frames():
    def deeply_nested_helper():
        raise KeyError("\x1b[2Jabsent")

    with pytest.raises(KeyError), er.record() as recording:
        Engine(lambda engine, batch: deeply_nested_helper()).run([0])
    traceback = recording.show().partition("\nTraceback")[2].partition("\n\n")[0]
    assert re.search(r'test_overview.py", line \d+, in deeply_nested_helper\n +raise KeyError', traceback)
    assert "event_recorder/" not in traceback
    assert "\x1b" not in traceback
    assert "in deeply_nested_helper" in str(recording.report())


def test_an_output_that_is_sometimes_an_integer_keeps_those_steps():
    trainer = Engine(lambda engine, batch: {"loss": 1.0, "beta": min(1, batch / 8), "count": batch})
    shown = summarise(recorded(trainer.run, range(1, 11)))[0]["outputs"]
    assert [(output["name"], output["count"], output["last"]) for output in shown] == [("beta", 10, 1)]


def test_clipping_is_told_of_with_the_norm_before_it():
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(engine, slope):
        optimizer.zero_grad()
        (slope * weight).backward()
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.step()

    recording = recorded(Engine(step).run, [0.5, 7.0, 3.0])
    assert "2 steps clipped, from norms up to 7;" in recording.show()
    assert [series.name for series in norm_series(*each_process(recording))] == ["norm after clipping"]
