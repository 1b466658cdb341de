from ignite.engine import Engine, Events
from ignite.metrics import Average, RunningAverage

from event_recorder.checks.rules.metrics import wiring as metrics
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


@twins(metrics.metrics_are_identical, subject="half, double", says="transforms read the same thing")
def test_transforms_share_a_loops_variable(faulty):
    lab = with_outputs(half=0.5, double=2)
    for key in ("half", "double"):
        transform = (lambda out: out[key]) if faulty else (lambda out, key=key: out[key])  # noqa: B023
        Average(transform).attach(lab, key)  # fault
    lab.fit(2)


@faulty(metrics.metrics_are_identical, says="one Average object")
def test_one_object_under_two_names():
    lab = with_outputs(half=0.5)
    for name, metric in dict.fromkeys(["loss", "half"], Average(lambda out: out["loss"])).items():
        metric.attach(lab, name)
    lab.fit(2)


@healthy(metrics.metrics_are_identical)
def test_a_total_that_equals_its_only_term():
    lab = with_outputs(total=1)
    Average(lambda out: out["loss"]).attach(lab, "loss")
    Average(lambda out: out["total"]).attach(lab, "total")
    lab.fit(2)


@twins(metrics.metric_is_fed_by_another_engine, subject="mean", iteration=12)
def test_the_evaluator_runs_within_the_epoch_of_a_shared_metric(faulty):
    lab = Lab()
    evaluator = Engine(lambda engine, batch: {"loss": lab.predict(engine, batch)[0].mean().item()})
    shared = Average(lambda out: out["loss"])  # fault
    shared.attach(lab, "mean")
    shared.attach(evaluator, "mean")
    event = Events.ITERATION_COMPLETED(every=8) if faulty else Events.EPOCH_COMPLETED
    lab.add_event_handler(event, lambda: evaluator.run(batches(3, seed=1)))
    lab.fit(2)


@healthy(metrics.metric_is_reset_within_epoch)
def test_a_running_average_spans_epochs():
    lab = returning_loss()
    RunningAverage(output_transform=float).attach(lab, "loss")
    RunningAverage(Average()).attach(lab, "smooth")
    lab.fit(3)


@twins(metrics.metric_is_reset_within_epoch, subject="mean", iteration=12, also=["metric-miswired"])
def test_one_object_is_attached_for_the_epoch_and_for_the_batch(faulty):
    lab = returning_loss()
    mean = Average()  # fault
    mean.attach(lab, "mean")
    (mean if faulty else Average()).attach(lab, "last", usage="batch_wise")
    lab.fit(2)


@twins(metrics.value_covers_all_evaluations, subject="loss", iteration=24, says="over all 4 runs")
def test_a_list_of_losses_is_never_cleared(faulty):
    def step(engine, batch):
        predicted, expected = lab.predict(engine, batch)
        losses.append((predicted - expected).abs().mean().item())
        return losses[-1]

    def summarise(engine):
        engine.state.metrics["loss"] = sum(losses) / len(losses)  # fault
        if not faulty:
            losses.clear()

    lab, evaluator, losses = Lab(), Engine(step), []
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, summarise)
    lab.each_epoch(lambda: evaluator.run(batches(3, seed=1))).fit(4)
