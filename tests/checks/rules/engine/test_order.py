import time
from functools import partial

import pytest
from ignite.engine import Events
from ignite.metrics import RunningAverage

from event_recorder.checks.rules.engine import order
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab
from tests.support import TRAINING


@twins(order.key_is_read_before_it_is_set, subject="log", iteration=10)
def test_a_filtered_logger_reads_before_the_average(faulty):
    def log(engine):
        return engine.state.metrics.get("average")

    lab, average = Lab(), RunningAverage(output_transform=lambda output: output["loss"])
    steps = [partial(average.attach, lab, "average"), partial(lab.on(Events.ITERATION_COMPLETED(every=10)), log)]
    for attach in reversed(steps) if faulty else steps:
        attach()
    lab.fit()


def remember(history, validator):
    history.append(validator.state.metrics.get("mae"))


@twins(order.key_is_read_before_it_is_set, subject="remember", iteration=12)
def test_a_partial_reads_before_validation(faulty):
    lab = Lab()
    handlers = [lab.validate, partial(remember, [], lab.validator)]
    lab.each_epoch(*reversed(handlers) if faulty else handlers).fit()


@healthy(order.key_is_read_before_it_is_set)
def test_a_total_that_is_reported_and_then_reset():
    def add(engine):
        engine.state.total += engine.state.output["loss"]

    def reset(engine):
        engine.state.total = 0.0

    lab, totals = Lab(), []
    reset(lab)
    lab.add_event_handler(Events.ITERATION_COMPLETED, add)
    lab.each_epoch(lambda engine: totals.append(engine.state.total), reset).fit()


KEYED = """
@trainer.on(Events.EPOCH_COMPLETED)
def report(engine):
    print(getattr(engine.state, "KEY", None))
@trainer.on(Events.EPOCH_COMPLETED)
def evaluate(engine):
    engine.state.KEY = nn.functional.mse_loss(model(loader[0][0]), loader[0][1]).item()
trainer.run(loader, 2)
"""


@pytest.mark.parametrize("key", ["holdout_accuracy", "last_layer_error"])
@faulty(order.key_is_read_before_it_is_set, subject="report", severity="error")
def test_the_name_of_the_key_does_not_matter(key, script):
    script(TRAINING + KEYED.replace("KEY", key))


@healthy(order.key_is_read_before_it_is_set)
def test_values_kept_for_next_time_under_plain_names():
    def report(engine):
        state = engine.state
        return lab.validator.state.metrics["mae"] - state.a, time.time() - state.b, state.iteration - state.c, state.d

    def remember(engine):
        engine.state.a = lab.validator.state.metrics["mae"]

    def mark(engine):
        engine.state.b, engine.state.c = time.time(), engine.state.iteration
        engine.state.d = engine.state.d + 1

    lab = Lab()
    lab.state.a = lab.state.b = lab.state.c = lab.state.d = 0
    lab.each_epoch(lab.validate, report, remember, mark).fit()


@twins(order.key_is_read_before_it_is_set, subject="log", severity="warning")
def test_a_logger_of_all_metrics(faulty):
    def log():
        return dict(lab.validator.state.metrics)

    lab = Lab()
    lab.each_epoch(*(log, lab.validate) if faulty else (lab.validate, log)).fit()


@healthy(order.key_is_read_before_it_is_set)
def test_a_handler_that_keeps_metrics_under_computed_keys():
    def smooth(engine):
        for key in {"steps": 1} if engine.state.iteration % 10 == 0 else ():
            engine.state.metrics[key] = engine.state.metrics.get(key, 0) + 1

    lab = Lab()
    lab.add_event_handler(Events.ITERATION_COMPLETED, smooth)
    RunningAverage(output_transform=lambda output: output["loss"]).attach(lab, "average")
    lab.fit()
