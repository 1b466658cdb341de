"""The functions that return DataFrames."""

import shutil
import time
from collections import Counter

import numpy as np
import pytest
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder import analysis
from tests.support import idle, recorded, rows, validated_training


def sleepy_training(sleep):
    """Calls `sleep(part, seconds)` in each part of the loop."""

    class Data:
        def __iter__(self):
            return (sleep("data", 0.04) for _ in range(5))

    trainer, evaluator = Engine(lambda e, b: sleep("step", 0.06)), Engine(lambda e, b: sleep("evaluate", 0.2))

    @trainer.on(Events.ITERATION_COMPLETED(every=2))
    def log():
        sleep("log", 0.1)

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        sleep("validate", 0.3)
        evaluator.run([0, 1])

    trainer.run(Data(), max_epochs=2, epoch_length=5)


def test_the_time_breakdown_agrees_with_known_sleeps(recording, steady_clock):
    sleepy_training(lambda part, seconds: time.sleep(seconds))
    epochs = analysis.time_breakdown(recording)
    assert rows(epochs, "engine", "epoch", "iterations") == [("trainer", 1, 5), ("trainer", 2, 5)]
    expected = [[0.2, 0.3, 0.9, 1.4], [0.2, 0.3, 1.0, 1.5]]
    assert np.allclose(epochs[["data_s", "step_s", "handlers_s", "wall_s"]], expected, atol=0.001)
    assert np.allclose(epochs[["data_s", "step_s", "handlers_s", "other_s"]].sum(axis=1), epochs.wall_s)
    assert analysis.time_breakdown(recording, "evaluator").step_s.sum() == pytest.approx(0.8, abs=0.001)

    times = analysis.handler_times(recording)
    assert rows(times, "handler", "calls", "filtered") == [("validate", 2, 0), ("log", 5, 5)]
    assert np.allclose(times[["total_s", "self_s"]], [[1.4, 0.6], [0.5, 0.5]], atol=0.001)
    assert np.allclose(analysis.iterations(recording).handlers_s, [0, 0.1] * 5, atol=0.001)


def test_on_the_real_clock_each_part_covers_its_sleeps_and_all_fit_into_the_run(recording):
    slept = Counter()

    def sleep(part, seconds):
        began = time.perf_counter()
        time.sleep(seconds / 2)
        slept[part if part in ("data", "step") else "handlers"] += time.perf_counter() - began

    began = time.perf_counter()
    sleepy_training(sleep)
    elapsed = time.perf_counter() - began
    found = analysis.time_breakdown(recording).sum(numeric_only=True)
    # These bounds hold however long the machine stalls, and close in on the sleeps when it does not.
    assert all(found[f"{part}_s"] >= slept[part] > 0 for part in ("data", "step", "handlers"))
    assert found.data_s + found.step_s + found.handlers_s <= found.wall_s <= elapsed


def test_the_straggler_is_late_between_steps_while_the_others_wait_inside_them(steady_clock, monkeypatch, tmp_path):
    def train(rank, logging):
        if rank == 0:  # an engine that the other ranks do not have
            evaluator = Engine(idle)
            evaluator.run(range(3))
        for _ in ("pretraining", "fine-tuning"):
            trainer = Engine(lambda engine, batch: time.sleep(0.5 - logging))
            trainer.add_event_handler(Events.ITERATION_STARTED, lambda: time.sleep(logging))
            trainer.run(range(5))

    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, logging in enumerate([0.1, 0.4, 0.2]):
        monkeypatch.setenv("RANK", str(rank))
        node = recorded(train, rank, logging)
        shutil.copytree(node.path, tmp_path / "job", dirs_exist_ok=True)
    found = analysis.stragglers(er.load(tmp_path / "job"))
    assert rows(found, "global_rank", "last_share") == [(1, 1), (2, 0), (0, 0)]
    assert np.allclose(found[["late_s", "step_s"]], [[8 * 0.3, 1], [8 * 0.1, 3], [0, 4]], atol=0.001)


def test_iterations_gradient_flow_and_update_ratios():
    recording = recorded(validated_training, level="all")
    each, flow, updates = (f(recording) for f in (analysis.iterations, analysis.gradient_flow, analysis.update_ratios))
    outputs = recording.tensors.query("engine == 'trainer' and source == 'output'")
    assert rows(each, "iteration", "loss", "lr") == [(n + 1, loss, 0.1) for n, loss in enumerate(outputs["mean"])]
    assert np.allclose(each.grad_norm, flow.groupby("iteration").norm.agg(np.linalg.norm))
    assert np.allclose(updates.ratio, 0.1 * flow.norm / updates.weight_norm, rtol=1e-4)


@pytest.mark.parametrize("name", ["time_breakdown", "handler_times", "iterations", "gradient_flow", "stragglers"])
def test_an_empty_recording_gives_an_empty_table(recording, name):
    assert getattr(analysis, name)(recording).empty


def test_the_repr_says_what_is_in_a_recording(recording):
    validated_training()
    assert "trainer    1 run   2 epochs  16 iterations" in repr(recording)
    assert "grad_stats (64)" in repr(recording)
