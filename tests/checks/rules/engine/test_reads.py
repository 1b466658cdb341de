import pytest
from ignite.engine import Engine, Events
from ignite.handlers import global_step_from_engine
from ignite.metrics import Average, RunningAverage

from event_recorder.checks.rules.engine import reads
from tests.checks.cases import healthy, twins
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


@twins(reads.evaluator_epoch_stands_for_trainers, subject="log", says="1 in each of its 3 runs")
def test_results_are_filed_under_the_evaluators_epoch(faulty):
    def log(engine):
        results[engine.state.epoch] = engine.state.metrics["mae"]  # fault

    def log_by_trainer(engine):
        results[lab.state.epoch] = engine.state.metrics["mae"]

    lab, results = Lab(), {}
    lab.validator.add_event_handler(Events.COMPLETED, log if faulty else log_by_trainer)
    lab.each_epoch(lab.validate).fit(3)


@twins(reads.evaluator_epoch_stands_for_trainers, subject="OutputHandler")
@needs("pytorch-ignite", "0.5", "the loggers are in ignite.handlers")
def test_a_logger_on_the_evaluator_has_no_global_step(faulty, tmp_path):
    from ignite.handlers.tensorboard_logger import TensorboardLogger

    lab = Lab()
    options = {"metric_names": "all", "global_step_transform": None if faulty else global_step_from_engine(lab)}
    with TensorboardLogger(tmp_path / "logs") as logger:
        logger.attach_output_handler(lab.validator, Events.EPOCH_COMPLETED, tag="validation", **options)  # fault
        lab.each_epoch(lab.validate).fit(3)


@twins(reads.epoch_metric_is_read_each_iteration, subject="loss", iteration=1, says="first 12 reads")
def test_an_epochs_metric_is_logged_in_each_iteration(faulty):
    lab, shown = Lab(), []
    (Average if faulty else RunningAverage)(output_transform=lambda out: out["loss"]).attach(lab, "loss")  # fault
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: shown.append(engine.state.metrics.get("loss")))
    lab.fit(2)


@twins(reads.trainers_metric_stands_for_evaluators, says="Nothing reads validator's own mae")
def test_the_handlers_argument_is_taken_for_the_evaluator(faulty):
    def report(engine):
        lab.validate()
        shown.append(engine.state.metrics["mae"])  # fault

    def report_both(engine):
        lab.validate()
        shown.append((engine.state.metrics["mae"], lab.validator.state.metrics["mae"]))

    lab, shown = Lab(), []
    Average(lambda out: out["loss"]).attach(lab, "mae")
    lab.each_epoch(report if faulty else report_both).fit(2)


@twins(reads.results_are_read_after_the_next_run, subject="report", iteration=12)
def test_training_and_validation_results_are_one_dict(faulty):
    def report():
        train = lab.validator.run(batches(2)).metrics  # fault
        valid = lab.validator.run(batches(2, seed=1)).metrics
        shown.append((train["mae"], valid["mae"]))

    def report_in_turn():
        metrics = lab.validator.run(batches(2)).metrics
        train = metrics["mae"]
        metrics = lab.validator.run(batches(2, seed=1)).metrics
        shown.append((train, metrics["mae"]))

    lab, shown = Lab(), []
    lab.each_epoch(report if faulty else report_in_turn).fit(2)
    assert (shown[0][0] == shown[0][1]) == faulty
