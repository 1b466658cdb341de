import warnings

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping

import event_recorder as er
from tests.checks.lab import Lab
from tests.support import idle, recorded, rows, run_steps

WARNING_SCRIPT = """
import logging, warnings
from ignite.engine import Engine
warnings.warn("while setting up")
def step(engine, batch):
    warnings.warn("token=hf_abcdefghijklmnopqrstuvwxyz0123456789", RuntimeWarning)
    warnings.warn(f"batch {batch}", FutureWarning)
    warnings.warn("hidden", DeprecationWarning)
warnings.simplefilter("always", RuntimeWarning)
warnings.simplefilter("ignore", DeprecationWarning)
trainer = Engine(step)
trainer.run(range(5))
logging.basicConfig()
logging.captureWarnings(True)
warnings.warn("logged")
for epoch in range(5):
    warnings.warn(f"epoch {epoch}")
"""


def test_warnings_are_recorded_once_and_shown_as_ever(script, tmp_path):
    assert (
        script(WARNING_SCRIPT).stderr.rpartition("event-recorder: recorded")[0] == script(WARNING_SCRIPT, on="0").stderr
    )
    table = er.load(tmp_path / "ignite_debug").warnings
    table = table[table.location.str.contains("train.py")]
    assert "hf_abc" not in "".join(table.message)
    assert [
        (text[:7], place.rpartition(":")[2], n) for text, place, n in rows(table, "message", "location", "iteration")
    ] == [
        ("while s", "4", None),
        ("token=*", "6", 1),
        ("batch .", "7", 1),
        ("logged", "15", None),
        *[(f"epoch {epoch}", "17", None) for epoch in range(3)],
    ]


def test_a_warning_is_not_asked_for_its_text():
    class Counting(UserWarning):
        calls = 0

        def __str__(self):
            Counting.calls += 1
            return "text"

    def step():
        warnings.warn(Counting("argument"), stacklevel=1)

    with pytest.warns(Counting):
        step()
    unrecorded = Counting.calls
    with pytest.warns(Counting):
        recording = run_steps(step, 1)
    assert Counting.calls == 2 * unrecorded
    assert "argument" in rows(recording.warnings, "message")


@pytest.mark.parametrize("host_devices", [{"cpu"}, set()], ids=["host", "device"])
def test_objectives_and_weight_changes_are_the_true_numbers(monkeypatch, host_devices):
    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", host_devices)
    lab, weights = Lab(), []
    lab.add_event_handler(
        Events.STARTED | Events.ITERATION_COMPLETED, lambda: weights.append(lab.net.body.weight.clone())
    )
    recording = recorded(lab.fit, 1)

    assert rows(recording.objectives, "value") == pytest.approx(rows(recording.tensors.query("path == 'loss'"), "mean"))
    assert "lab.py:" in recording.objectives.location[0]
    changes = recording.weights.query("parameter == 'body.weight' and moment == 'step'")
    assert rows(changes, "iteration") == [1, 2, 4, 8]

    def rms(values):
        return values.square().mean().sqrt().item()

    expected = [rms(weights[7]), rms(weights[8] - weights[7]), 1]
    assert rows(changes, "weight_rms", "update_rms", "moved")[3] == pytest.approx(expected, rel=1e-4)


def test_memory_is_sampled_ever_more_rarely():
    samples = recorded(lambda: Engine(idle).run(range(5000))).memory
    assert rows(samples, "iteration")[:16] == list(range(1, 17))
    assert len(samples) < 160


def test_a_stopper_is_overheard_without_a_second_call_of_its_score_function():
    scores, trainer = iter([1, torch.tensor(3.0), 2.5, 2]), Engine(idle)
    stopper = EarlyStopping(2, lambda engine: next(scores), trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, stopper)
    before = set(vars(stopper))
    table = recorded(lambda: trainer.run([0], 9)).stopping_scores

    assert rows(table, "score", "waited", "stopped") == [(1, 0, False), (3, 0, False), (2.5, 1, False), (2, 2, True)]
    assert (trainer.state.epoch, stopper.best_score, set(vars(stopper))) == (4, 3, before)
