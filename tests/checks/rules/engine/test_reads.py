import pytest
from ignite.engine import Engine, Events
from ignite.handlers import global_step_from_engine
from ignite.metrics import Average, RunningAverage

from event_recorder.checks.rules.engine import reads
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, batches
from tests.support import needs


def loss_evaluator(lab, through=lambda loss: loss):
    def step(engine, batch):
        predicted, expected = lab.predict(engine, batch)
        return through((predicted - expected).abs().mean().item())

    return Engine(step)


@twins(reads.last_output_stands_for_evaluation, subject="log", iteration=12, says="a run of 4 batches")
def test_the_last_batch_is_logged_as_the_validation_loss(faulty):
    def log_output():
        state = evaluator.run(batches(4, seed=1))
        history.append(state.output)  # fault

    def log_metric():
        history.append(evaluator.run(batches(4, seed=1)).metrics["loss"])

    lab, history = Lab(), []
    evaluator = loss_evaluator(lab)
    Average().attach(evaluator, "loss")
    lab.each_epoch(log_output if faulty else log_metric).fit(2)


@healthy(reads.last_output_stands_for_evaluation)
@pytest.mark.parametrize("divide", [True, False], ids=["mean", "sum"])
def test_the_step_returns_its_running_total(divide):
    def total(loss):
        losses.append(loss)
        return sum(losses) / (len(losses) if divide else 1)

    lab, losses, history = Lab(), [], []
    evaluator = loss_evaluator(lab, total)
    lab.each_epoch(losses.clear, lambda: history.append(evaluator.run(batches(20, seed=1)).output)).fit(2)


@healthy(reads.last_output_stands_for_evaluation)
def test_the_last_predictions_are_shown_and_the_last_training_loss_printed():
    lab, shown = Lab(), []
    lab.validator.add_event_handler(Events.COMPLETED, lambda engine: shown.append(engine.state.output[0].shape))
    lab.each_epoch(lab.validate, lambda engine: shown.append(engine.state.output["loss"])).fit(2)


@healthy(reads.logger_counts_by_evaluator)
def test_one_log_line_for_every_engine():
    def describe(engine):
        return engine.state.epoch, engine.state.iteration, engine.state.metrics

    lab = Lab()
    lab.validator.add_event_handler(Events.COMPLETED, describe)
    lab.each_epoch(lab.validate, describe).fit(3)


@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.COMPLETED], ids=["epoch", "run"])
@twins(reads.logger_counts_by_evaluator, subject="OutputHandler")
@needs("pytorch-ignite", "0.5", "the loggers are in ignite.handlers")
def test_a_logger_on_the_evaluator_has_no_global_step(faulty, event, tmp_path):
    from ignite.handlers.tensorboard_logger import TensorboardLogger

    lab = Lab()
    options = {"metric_names": "all", "global_step_transform": None if faulty else global_step_from_engine(lab)}
    with TensorboardLogger(tmp_path / "logs") as logger:
        logger.attach_output_handler(lab.validator, event, tag="validation", **options)  # fault
        lab.each_epoch(lab.validate).fit(3)


@twins(reads.epoch_metric_is_read_each_iteration, subject="loss", iteration=1, says="first 12 reads")
def test_an_epochs_metric_is_logged_in_each_iteration(faulty):
    lab, shown = Lab(), []
    (Average if faulty else RunningAverage)(output_transform=lambda out: out["loss"]).attach(lab, "loss")  # fault
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: shown.append(engine.state.metrics.get("loss")))
    lab.fit(2)


@faulty(reads.last_output_stands_for_evaluation, subject="History")
def test_an_object_on_the_evaluator_keeps_its_output():
    class History(list):
        def __call__(self, engine):
            self.append(getattr(engine.state, "output"))  # noqa: B009

    lab = Lab()
    evaluator = loss_evaluator(lab)
    evaluator.add_event_handler(Events.COMPLETED, History())
    lab.each_epoch(lambda: evaluator.run(batches(4, seed=1))).fit(2)


@faulty(reads.epoch_metric_is_read_each_iteration, says="first 3 reads")
def test_a_filtered_logger_asks_whether_the_metric_is_there():
    def log(engine, name):
        return engine.state.metrics[name] if name in engine.state.metrics else None  # noqa: SIM401

    lab = Lab()
    Average(lambda out: out["loss"]).attach(lab, "loss")
    lab.add_event_handler(Events.ITERATION_STARTED(every=4), log, "loss")
    lab.fit(2)
