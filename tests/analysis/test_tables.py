"""The functions that return DataFrames."""

import time

import numpy as np
import pytest
from ignite.engine import Engine, Events

from event_recorder import analysis
from tests.support import recorded, rows, validated_training


def test_the_time_breakdown_agrees_with_known_sleeps(recording):
    slept = dict.fromkeys(["data", "step", "log", "validate", "evaluate"], 0.0)

    def sleep(part, seconds):
        """A busy machine oversleeps, so the witness is a clock of its own."""
        began = time.perf_counter()
        time.sleep(seconds)
        slept[part] += time.perf_counter() - began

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
    epochs = analysis.time_breakdown(recording)
    assert rows(epochs, "engine", "epoch", "iterations") == [("trainer", 1, 5), ("trainer", 2, 5)]
    handlers = slept["log"] + slept["validate"] + slept["evaluate"]
    expected = [slept["data"], slept["step"], handlers, sum(slept.values())]
    assert epochs[["data_s", "step_s", "handlers_s", "wall_s"]].sum().tolist() == pytest.approx(expected, rel=0.05)
    assert np.allclose(epochs[["data_s", "step_s", "handlers_s", "other_s"]].sum(axis=1), epochs.wall_s)
    assert analysis.time_breakdown(recording, "evaluator").step_s.sum() == pytest.approx(slept["evaluate"], rel=0.05)

    times = analysis.handler_times(recording)
    assert rows(times, "handler", "calls", "filtered") == [("validate", 2, 0), ("log", 5, 5)]
    assert times.self_s.tolist() == pytest.approx([slept["validate"], slept["log"]], rel=0.05)
    each = analysis.iterations(recording)
    assert (each.handlers_s >= 0.1).tolist() == [False, True] * 5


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
    assert "grad_stats (64)" in recording._repr_html_()
