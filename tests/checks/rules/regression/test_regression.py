"""Each case changes one thing in a training, and checks it against the unchanged one with another seed."""

import sys
import time

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn

import event_recorder as er
from event_recorder.checks.rules.regression import baselines, costs, results, training, wiring
from event_recorder.compare.tolerances import upper_limit
from tests.checks.cases import twins
from tests.support import idle, network, recorded


def batches(seed, count, size=32, prepare=lambda x: x):
    inputs = torch.randn(count, size, 6, generator=torch.Generator().manual_seed(seed))
    return [(prepare(x), (x[:, 0] + x[:, 1] > 0).long()) for x in inputs]


class Experiment:
    def __init__(self, seed=1, lr=0.3):
        self.model = network(seed=seed)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr)
        self.trainer = create_supervised_trainer(self.model, self.optimizer, nn.CrossEntropyLoss())
        self.evaluator = create_supervised_evaluator(self.model, {"accuracy": Accuracy()})
        self.data, self.held_out = batches(seed, 12), batches(99, 2, 128)
        self.handlers = {self.validate: Events.EPOCH_COMPLETED, self.save: Events.EPOCH_COMPLETED}
        self.handlers[self.log] = Events.ITERATION_COMPLETED

    def validate(self):
        self.evaluator.run(self.held_out)

    def save(self):
        pass

    def log(self):
        pass

    def fit(self, epochs=3):
        for handler, event in self.handlers.items():
            self.trainer.add_event_handler(event, handler)
        self.trainer.run(self.data, epochs)


def record(experiment, epochs=3):
    return recorded(experiment.fit, epochs)


@pytest.fixture(scope="module")
def good():
    return record(Experiment(seed=0))


def against(baseline, run):
    """Times are left out where the baseline was not recorded on the steady clock."""
    recording = run if isinstance(run, er.Recording) else record(run)
    return recording.check(baseline=baseline, thresholds={"regression": {"min_seconds": 1e9}})


@pytest.fixture(autouse=True)
def _on_a_quiet_machine(monkeypatch):
    monkeypatch.setattr("event_recorder.probes.engine.runs.core_times", dict)


@twins(results.loss_is_worse, subject="loss", iteration=28, says="over iterations 28 to 36", also=["regression"])
def test_a_lower_rate(good, faulty):
    return against(good, Experiment(lr=0.02 if faulty else 0.3))


@twins(results.metric_is_worse, subject="accuracy", iteration=36)
def test_validation_reads_the_features_in_another_order(good, faulty):
    experiment = Experiment(seed=2)
    experiment.held_out = batches(99, 2, 128, lambda x: x.flip(1) if faulty else x)
    return against(good, experiment)


@pytest.mark.parametrize("name", ["loss", "accuracy", "zzz"])
@pytest.mark.parametrize(
    ("usual", "worse", "better"),
    [([9, 5, 3, 3], [9, 9, 8, 8], [9, 2, 1, 0.1]), ([30, 50, 52, 52], [30, 30, 31, 31], [30, 90, 99, 99])],
)
def test_the_baseline_and_not_the_name_tells_which_way_is_worse(name, usual, worse, better):
    def measure(values):
        engine = Engine(lambda engine, batch: engine.state.metrics.update({name: values[engine.state.epoch - 1]}))
        engine.run([torch.zeros(999)], len(values))

    baseline = recorded(measure, usual)
    found = [[one.subject for one in against(baseline, recorded(measure, run)).problems] for run in (worse, better)]
    assert found == [[name], []]


def test_a_shorter_run_is_compared_with_the_baseline_at_its_own_end():
    findings = against(record(Experiment(seed=0), 8), record(Experiment(), 1))
    assert not findings.problems
    assert "it has 96 iterations and this run 12" in repr(findings)


def test_the_spread_of_several_baselines_sets_the_tolerance():
    alone, alike, apart = (upper_limit(values, 0.4) for values in ([1.0], [0.99, 1.0, 0.995, 0.99], [0.2, 0.5, 1.0]))
    assert 1.0 < alike < 1.2 < alone < apart
    slowish = record(Experiment(lr=0.03))
    loose = [record(Experiment(seed, lr)) for seed, lr in ((2, 0.3), (3, 0.04))]
    assert [bool(against(baseline, slowish).problems) for baseline in (loose[0], loose)] == [True, False]


def timed(step=0.002, fetch=0.001, log=0.001, inner=0.001, stall=0.0):
    def run():
        trainer = Engine(lambda engine, batch: time.sleep(step + stall * (engine.state.iteration == 5)))
        evaluator = Engine(lambda engine, batch: time.sleep(inner))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(log))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(range(10)))
        trainer.run((time.sleep(fetch) for _ in range(30)), 3, epoch_length=10)

    return recorded(run)


@twins(costs.call_is_slower, subject="step", says="takes 51.0 ms, against 2.0 ms")
def test_a_slower_step_and_not_one_stall(faulty):
    return (timed(step=0.051) if faulty else timed(step=0.003, stall=5)).check(baseline=timed())


@pytest.mark.parametrize(
    ("change", "subject", "engine"),
    [("fetch", "data", "trainer"), ("log", "<lambda>", "trainer"), ("inner", "step", "evaluator")],
)
def test_the_slower_call_is_named(steady_clock, change, subject, engine):
    findings = timed(**{change: 0.01}).check(baseline=timed())
    assert [(found.subject, found.engine) for found in findings if found.kind == "regression"] == [(subject, engine)]


def test_waiting_for_a_core_is_not_a_regression(steady_clock, monkeypatch):
    baseline = timed(step=0.02)
    times = {"running_ns": 10**9, "waiting_ns": 3 * 10**9}
    monkeypatch.setattr("event_recorder.probes.engine.runs.core_times_since", lambda start: times)
    assert [bool(timed(step=step).check(baseline=baseline).problems) for step in (0.08, 0.4)] == [False, True]


@pytest.mark.skipif(sys.platform != "linux", reason="the memory in use is known on Linux")
@twins(costs.memory_is_higher, subject="host memory", says="grows by")
def test_a_cache_is_filled_at_the_start(good, faulty):
    experiment, cache = Experiment(), []
    experiment.handlers[lambda: cache.append(torch.ones(40_000_000 if faulty else 9))] = Events.ITERATION_COMPLETED(
        once=1
    )
    return against(good, experiment)


@pytest.mark.skipif(sys.platform == "win32", reason="there is no peak on Windows")
def test_between_processes_the_peak_counts(script, tmp_path):
    source = """
        import sys, torch
        from ignite.engine import Engine
        Engine(lambda engine, batch: torch.ones(int(sys.argv[1])).sum()).run([0])
    """
    for name, size in (("small", 1), ("large", 10**8)):
        script(source, str(size), RUN=name)
    small, large = er.load_all(tmp_path / "ignite_debug")
    assert [found.subject for found in against(small, large).problems] == ["host memory"]
    assert not against(large, small).problems


@twins(wiring.handler_no_longer_runs, subject="Experiment.save", says="it would run 3 times")
def test_saving_is_left_out(good, faulty):
    experiment = Experiment()
    del experiment.handlers[experiment.save if faulty else experiment.log]
    experiment.handlers[experiment.log] = Events.ITERATION_COMPLETED
    experiment.handlers[lambda: None] = Events.STARTED
    return against(good, experiment)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda e: e.handlers.update({e.log: Events.ITERATION_COMPLETED(every=9)}), "Experiment.log runs 4 times"),
        (lambda e: setattr(e, "evaluator", Engine(idle)), "Accuracy no longer runs"),
        (lambda e: setattr(e.evaluator, "run", len), "The engine evaluator runs in the baseline, and no longer does"),
        (
            lambda e: e.handlers.update({e.save: Events.EPOCH_STARTED}),
            "on EPOCH_STARTED, and in the baseline on EPOCH_C",
        ),
    ],
)
def test_other_changes_of_wiring_are_named_once(good, change, text):
    experiment = Experiment()
    change(experiment)
    (finding,) = [found for found in against(good, experiment).problems if found.kind == "regression"]
    assert text in finding.message


@twins(wiring.handler_has_moved, says="on EPOCH_COMPLETED, and in the baseline")
def test_saving_comes_before_validation(good, faulty):
    experiment = Experiment()
    last = experiment.validate if faulty else experiment.save
    experiment.handlers[last] = experiment.handlers.pop(last)
    return against(good, experiment)


@twins(training.parameter_no_longer_learns, subject="0.bias", says="requires_grad is off")
def test_a_bias_is_frozen(good, faulty):
    experiment = Experiment()
    experiment.model[0].bias.requires_grad_(not faulty)
    return against(good, experiment)


def test_a_group_with_a_rate_of_zero_no_longer_learns(good):
    experiment = Experiment()
    bias = experiment.optimizer.param_groups[0]["params"].pop()
    experiment.optimizer.add_param_group({"params": [bias], "lr": 0.0})
    assert "The baseline trains 2.bias, and this run does not: the steps change" in repr(against(good, experiment))


@twins(training.inputs_have_another_shape, subject="batch.0", says="float32[48, 6], and in the baseline float32[32, 6]")
def test_another_batch_size_and_not_a_short_last_batch(good, faulty):
    experiment = Experiment()
    experiment.data = batches(1, 12, 48) if faulty else batches(1, 11) + batches(2, 1, 20)
    return against(good, experiment)


@twins(
    training.inputs_have_another_scale, subject="batch.0", says="standard deviation of 2", also=["validation-mismatch"]
)
def test_inputs_are_scaled_differently(good, faulty):
    experiment = Experiment()
    experiment.data = batches(1, 12, prepare=lambda x: x * (2.2 if faulty else 1.2))
    return against(good, experiment)


@twins(baselines.baseline_is_not_comparable, says="Its engines are: trainer, evaluator")
def test_a_baseline_of_another_script_and_not_renamed_engines(good, faulty):
    def run():
        other = Engine(idle)
        other.run([0])

    def renamed():
        again = Engine(idle)
        again.run([0])

    return against(good if faulty else recorded(renamed), recorded(run))


def test_a_folder_of_baselines_leaves_out_the_run_that_is_checked(tmp_path, cli):
    for name, lr in (("first", 0.3), ("second", 0.3), ("worse", 0.02)):
        recording = recorded(Experiment(len(name), lr).fit, directory=tmp_path, name=name)
    status, out, _ = cli("check", tmp_path, "--baseline", tmp_path)
    assert (status, out.splitlines()[-1]) == (1, f"Checked {recording.path} against first, second")
    with pytest.raises(AssertionError, match="regression: loss"):
        recording.assert_healthy(baseline=tmp_path / "first")
    with pytest.raises(er.SettingError, match="empty"):
        recording.check(baseline=[])


def test_an_evaluator_that_serves_several_loaders_is_compared_on_each():
    def run(first):
        trainer = Engine(idle)
        evaluator = Engine(lambda engine, batch: engine.state.metrics.update(error=batch.mean().item()))
        for value in (first, 50.0):
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda x: evaluator.run([torch.full([999], x)]), value)
        trainer.run([0], 3)

    baseline = recorded(run, 1.0)
    assert [len(against(baseline, recorded(run, first)).problems) for first in (1.1, 9.0)] == [0, 1]


def test_filtered_handlers_are_not_missing_from_a_shorter_or_a_longer_run():
    def run(epochs):
        trainer = Engine(idle)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: None)
        trainer.add_event_handler(Events.ITERATION_STARTED(after=18), lambda: None)
        trainer.add_event_handler(Events.EPOCH_COMPLETED(every=5), lambda: None)
        trainer.run(range(10), epochs)

    short, long = recorded(run, 2), recorded(run, 10)
    assert against(short, long).problems == against(long, short).problems == []


def test_each_set_of_data_is_compared_with_its_own_values_also_when_another_is_added():
    def evaluating(held_out, with_noise):
        experiment = Experiment()
        noise = [(x, 1 - y) for x, y in batches(7, 2, 128)]
        seen = experiment.data

        def validate():
            for data in (noise, seen, held_out) if with_noise else (seen, held_out):
                experiment.evaluator.run(data)

        experiment.handlers = {validate: Events.EPOCH_COMPLETED}
        return record(experiment)

    def worse(run):
        return [found.message for found in against(baseline, run) if found.rule == results.metric_is_worse.name]

    held_out = batches(99, 2, 128)
    baseline = evaluating(held_out, with_noise=False)
    assert worse(evaluating(held_out, with_noise=True)) == []
    (message,) = worse(evaluating([(x, 1 - y) for x, y in held_out], with_noise=False))
    assert message.startswith("accuracy on held_out is 0.")
