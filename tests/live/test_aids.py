"""Saving, PyTorch's own tools, fake data, dumps, skipping and stopping."""

import json

import pytest
import torch
from ignite.engine import Engine, Events
from PIL import Image

import event_recorder as er
from event_recorder.live import interventions
from tests.support import TRAINING, idle, recorded, rows, validated_training


def test_chosen_iterations_are_saved_profiled_and_watched_for_anomalies(script, tmp_path):
    source = """
import dataclasses, numpy as np
@dataclasses.dataclass
class Extra:
    image: torch.Tensor
    index: np.ndarray
    wide: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(2, np.longdouble))
watched = []
@trainer.on(Events.ITERATION_COMPLETED)
def log():
    watched.extend([trainer.state.iteration] * torch.is_anomaly_enabled())
trainer.run([(*batch, Extra(torch.full((5, 3, 8, 8), 0.5), np.arange(2))) for batch in loader])
print(watched, torch.is_anomaly_enabled(), model[0].weight.tolist())
"""
    done = script(TRAINING + source, SAVE="1, 9-10", ANOMALY="3-4,7", PROFILE="5-6")
    assert done.stdout == script(TRAINING + source, on=None).stdout.replace("[]", "[3, 4, 7]", 1)
    recording = er.load(tmp_path / "ignite_debug")
    saved = recording.path / "saved"
    assert sorted(path.name for path in saved.glob("*output.pt")) == [f"trainer_{n:06d}_output.pt" for n in (1, 9, 10)]
    x, _, extra = torch.load(saved / "trainer_000009_batch.pt", weights_only=True)
    ninth = recording.tensors.query("iteration == 9").set_index("path")
    assert (x.max().item(), extra["index"].tolist()) == (ninth["max"]["0"], [0, 1])
    assert extra["wide"] == [1, 1]  # torch has no such dtype
    assert torch.load(saved / "trainer_000009_output.pt", weights_only=True) == {"loss": ninth["mean"]["loss"]}
    assert Image.open(saved / "trainer_000001_batch_2.image.png").size == (3 * 66 + 2, 2 * 66 + 2)
    (profile,) = (recording.path / "profile").iterdir()
    names = [entry.get("name") for entry in json.loads(profile.read_text())["traceEvents"]]
    assert (names.count("log"), names.count("trainer step")) == (2, 2)
    assert "aten::addmm" in names


def test_the_first_non_finite_step_can_be_run_again_alone(script, tmp_path):
    poison = "loader[5][1][0] = 1e30\ntrainer.run(loader)\n"
    assert "went non-finite at iteration 6" in script(TRAINING + poison, SAVE="NonFinite").stderr
    saved = torch.load(next(tmp_path.glob("ignite_debug/*/saved/*")), weights_only=True)
    assert all(weight.isfinite().all() for weight in saved["weights"]["model"].values())
    scope = {}
    exec(TRAINING, scope)
    scope["model"].load_state_dict(saved["weights"]["model"])
    torch.set_rng_state(saved["rng"]["torch"])
    again = recorded(scope["trainer"].run, [saved["batch"]]).grad_stats
    original = er.load(tmp_path / "ignite_debug").grad_stats.query("iteration == 6")
    assert rows(again, "parameter", "norm") == rows(original, "parameter", "norm")
    assert scope["trainer"].state.output == saved["output"] == {"loss": float("inf")}


def test_fake_data_reads_one_batch_keeps_epoch_lengths_and_says_so(script, tmp_path, cli):
    source = """
        from ignite.engine import Engine
        class Data:
            def __len__(self): return 3
            def __iter__(self): return (print("read", n) or n for n in (5, 6, 7))
        Engine(lambda engine, batch: print(engine.state.epoch, batch)).run(Data(), 2)
    """
    assert script(source, FAKE_DATA="yes").stdout.splitlines() == ["read 5", *["1 5"] * 3, *["2 5"] * 3]
    assert "the data was fake" in cli("show", tmp_path / "ignite_debug")[1]


def test_the_variables_dump_skip_and_stop(script, tmp_path, cli):
    source = """
        from ignite.engine import Engine, Events
        trainer = Engine(lambda engine, batch: None)
        @trainer.on(Events.ITERATION_COMPLETED)
        def count(engine):
            engine.state.metrics["seen"], engine.state.api_key = engine.state.iteration, "hunter2"
        @trainer.on(Events.ITERATION_COMPLETED)
        def upload():
            raise ConnectionError
        print(trainer.run(range(9)).iteration)
    """
    done = script(source, DUMP_BEFORE="count#2-3", DUMP_AFTER="trainer:c*#3;cuont", SKIP="upload", STOP_AFTER="count#4")
    assert done.stdout == "4\n"
    assert "IGNITE_DEV_DEBUG_DUMP_AFTER: 'cuont' matched no handler. Did you mean count?" in done.stderr
    recording = er.load(tmp_path / "ignite_debug")
    dumps = sorted((recording.path / "dumps").iterdir())
    names = ["000001_count_before.json", "000002_count_before.json", "000003_count_after.json"]
    assert [dump.name for dump in dumps] == names
    states = [json.loads(dump.read_text())["state"] for dump in dumps]
    assert [(state["metrics"]["seen"], state["api_key"]) for state in states] == [(1, "***"), (2, "***"), (3, "***")]
    assert rows(recording.handlers.query("handler == 'upload'"), "status") == ["skipped"] * 4
    assert cli("show", recording.path)[1].count("this run was altered") == 2


def test_stopping_after_an_evaluators_handler_ends_the_trainer_too():
    recording = recorded(validated_training, 5, stop_after="evaluator:Accuracy.completed")
    assert rows(recording.runs.tail(1), "engine", "action", "epoch") == [("trainer", "terminated", 1)]


def test_dumps_are_capped_and_safely_named(monkeypatch, capsys):
    monkeypatch.setattr(interventions, "MAX_DUMPS", 3)
    trainer = Engine(idle)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, type('../"a"/<b>', (), {"__call__": lambda self: None})())
    recording = recorded(trainer.run, range(9), dump_after="ALL")
    assert sorted(p.name for p in (recording.path / "dumps").iterdir()) == [f"00000{n}_a_b_after.json" for n in "123"]
    assert capsys.readouterr().err.count("no more than 3 dumps") == 1


def test_record_refuses_a_bad_selection_with_an_example():
    with pytest.raises(er.SettingError, match="such as trainer:log_"):
        recorded(idle, skip="log#9-1")
