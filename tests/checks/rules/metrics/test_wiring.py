import contextlib

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, Average, RunningAverage

import event_recorder as er
from event_recorder.checks.rules.metrics import wiring
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, batches


def with_outputs(**factors):
    lab = Lab()
    lab._process_function = lambda engine, batch: {
        "loss": (loss := lab.iterate(engine, batch)["loss"]),
        **{name: loss * factor for name, factor in factors.items()},
    }
    return lab


def returning_loss():
    lab = Lab()
    lab._process_function = lambda engine, batch: lab.iterate(engine, batch)["loss"]
    return lab


@twins(wiring.metrics_are_identical, subject="half, double", says="transforms read the same thing")
def test_transforms_share_a_loops_variable(faulty):
    lab = with_outputs(half=0.5, double=2)
    for key in ("half", "double"):
        transform = (lambda out: out[key]) if faulty else (lambda out, key=key: out[key])  # noqa: B023
        Average(transform).attach(lab, key)  # fault
    lab.fit(2)


@faulty(wiring.metrics_are_identical, says="one Average object")
def test_one_object_under_two_names():
    lab = with_outputs(half=0.5)
    for name, metric in dict.fromkeys(["loss", "half"], Average(lambda out: out["loss"])).items():
        metric.attach(lab, name)
    lab.fit(2)


@healthy(wiring.metrics_are_identical)
def test_a_total_that_equals_its_only_term():
    lab = with_outputs(total=1)
    Average(lambda out: out["loss"]).attach(lab, "loss")
    Average(lambda out: out["total"]).attach(lab, "total")
    lab.fit(2)


@twins(wiring.metric_is_fed_by_another_engine, subject="mean", iteration=12)
def test_the_evaluator_runs_within_the_epoch_of_a_shared_metric(faulty):
    lab = Lab()
    evaluator = Engine(lambda engine, batch: {"loss": lab.predict(engine, batch)[0].mean().item()})
    shared = Average(lambda out: out["loss"])  # fault
    shared.attach(lab, "mean")
    shared.attach(evaluator, "mean")
    event = Events.ITERATION_COMPLETED(every=8) if faulty else Events.EPOCH_COMPLETED
    lab.add_event_handler(event, lambda: evaluator.run(batches(3, seed=1)))
    lab.fit(2)


@healthy(wiring.metric_is_reset_within_epoch)
def test_a_running_average_spans_epochs():
    lab = returning_loss()
    RunningAverage(output_transform=float).attach(lab, "loss")
    RunningAverage(Average()).attach(lab, "smooth")
    lab.fit(3)


@twins(wiring.metric_is_reset_within_epoch, subject="mean", also=["metric-miswired"])
def test_one_object_is_attached_for_the_epoch_and_for_the_batch(faulty):
    lab = returning_loss()
    mean = Average()  # fault
    mean.attach(lab, "mean")
    (mean if faulty else Average()).attach(lab, "last", usage="batch_wise")
    lab.fit(2)


@faulty(wiring.metric_is_fed_by_another_engine)
def test_the_validation_is_attached_before_the_shared_metric():
    lab = returning_loss()
    evaluator = Engine(lambda engine, batch: lab.loss(batch).item())
    lab.each_epoch(lambda: evaluator.run(batches(3, seed=1)))
    for engine, metric in zip((lab, evaluator), [Average()] * 2, strict=True):
        metric.attach(engine, "mean")
    lab.fit(2)


@faulty(wiring.metric_is_reset_within_epoch, subject="mean", also=["metric-miswired"])
def test_a_running_average_resets_its_source():
    lab = returning_loss()
    mean = Average()
    mean.attach(lab, "mean")
    RunningAverage(mean).attach(lab, "smooth")
    with contextlib.suppress(Exception):  # some versions find the metric empty, and raise
        lab.fit(1)


@pytest.mark.parametrize("by_hand", [True, False], ids=["by hand", "attached"])
@twins(wiring.metric_refuses_its_input, subject="update", effects=["run-failed"])
def test_an_accuracy_gets_scores_for_classes(faulty, by_hand):
    output = torch.tensor([0.3, 0.9] if faulty else [0, 1]), torch.tensor([0, 1])
    accuracy = Accuracy()
    evaluator = Engine(lambda engine, batch: accuracy.update(output) if by_hand else output)
    if not by_hand:
        accuracy.attach(evaluator, "accuracy")
    with contextlib.suppress(ValueError), er.record() as recording:
        evaluator.run([0])
    return recording


@healthy(wiring.metrics_are_identical)
def test_two_formulas_for_one_number_on_one_line():
    lab = with_outputs(half=0.5)
    loss, half = Average(lambda out: out["loss"]), Average(lambda out: out["half"])
    for name, metric in {"whole": loss * 1, "doubled": half * 2}.items():
        metric.attach(lab, name)
    lab.fit(2)
