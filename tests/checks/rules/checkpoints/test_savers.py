from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, global_step_from_engine
from ignite.metrics import Average, MeanAbsoluteError
from torch import nn

from event_recorder.checks.rules.checkpoints import savers
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, batches


def validated(saver_for, epochs=4, lab=None):
    lab = lab or Lab()
    lab.validator.add_event_handler(Events.COMPLETED, saver_for({"net": lab.net}, lab))
    lab.each_epoch(lab.validate).fit(epochs)
    return lab


def worsening():
    """Its validation error falls for two epochs, after which it learns the opposite of the validation data."""
    lab = Lab()
    lab.loss = lambda batch: nn.functional.mse_loss(lab.net(batch.x), batch.y * (1 if lab.state.epoch < 3 else 0.3))
    return lab


@twins(savers.saver_has_the_wrong_sign, subject="mae", iteration=12, says="better when lower")
def test_an_error_is_the_score(faulty, tmp_path):
    score = Checkpoint.get_default_score_fn("mae", 1.0 if faulty else -1.0)
    validated(lambda objects, _: Checkpoint(objects, tmp_path, score_function=score))  # fault


@twins(savers.saver_has_the_wrong_sign, subject="gap", iteration=12)
def test_an_error_of_ones_own_is_the_score(faulty, tmp_path):
    def score(engine):  # fault
        return engine.state.metrics["gap"] * (1 if faulty else -1)

    lab = Lab()
    Average(lambda output: (output[0] - output[1]).abs().mean()).attach(lab.validator, "gap")
    validated(lambda objects, _: Checkpoint(objects, tmp_path, score_function=score), lab=lab)


@healthy(savers.saver_has_the_wrong_sign)
def test_the_first_epoch_really_is_the_best(tmp_path):
    lab = worsening()
    lab.fit(2)
    lab.state.max_epochs = 6
    validated(
        lambda objects, _: Checkpoint(objects, tmp_path, score_function=lambda e: -e.state.metrics["mae"]), 6, lab
    )


@twins(savers.score_is_one_batch, says="lab.state.output.loss")
def test_the_last_training_loss_is_the_score(faulty, tmp_path):
    def score(engine):  # fault
        return -(engine.state.output["loss"] if faulty else engine.state.metrics["loss"])

    lab = Lab()
    Average(lambda output: output["loss"]).attach(lab, "loss")
    lab.each_epoch(Checkpoint({"net": lab.net}, tmp_path, score_function=score)).fit()


@twins(savers.saver_compares_different_data)
def test_one_evaluator_for_training_and_validation_data(faulty, tmp_path):
    lab = Lab()
    on_training_data = lab.validator if faulty else Engine(lab.predict)
    lab.each_epoch(lambda: on_training_data.run(batches(2, seed=2)))
    score = Checkpoint.get_default_score_fn("mae", -1.0)
    validated(lambda objects, _: Checkpoint(objects, tmp_path, score_function=score), lab=lab)  # fault


@twins(savers.global_step_stands_still, iteration=24, says="refused 3")
def test_a_saver_on_the_evaluator_without_a_global_step(faulty, tmp_path):
    def saver(objects, lab):
        step = None if faulty else global_step_from_engine(lab)
        return Checkpoint(objects, tmp_path, global_step_transform=step)  # fault

    validated(saver)


@healthy(savers.global_step_stands_still)
def test_a_saver_called_again_when_the_run_completes(tmp_path):
    lab = Lab()
    lab.add_event_handler(Events.EPOCH_COMPLETED | Events.COMPLETED, Checkpoint({"net": lab.net}, tmp_path))
    lab.fit()


@faulty(savers.score_is_one_batch, says="evaluator.state.output")
def test_the_evaluators_last_loss_is_the_score(tmp_path):
    lab = Lab()
    evaluator = Engine(lambda engine, batch: lab.loss(batch).item())
    saver = Checkpoint({"net": lab.net}, tmp_path, score_function=lambda engine: -engine.state.output)
    evaluator.add_event_handler(Events.COMPLETED, saver)
    lab.each_epoch(lambda: evaluator.run(batches(3, seed=1))).fit(2)


@faulty(savers.saver_compares_different_data)
def test_one_saver_on_two_evaluators(tmp_path):
    lab = Lab()
    other = Engine(lab.predict)
    MeanAbsoluteError().attach(other, "mae")
    saver = Checkpoint({"net": lab.net}, tmp_path, score_function=Checkpoint.get_default_score_fn("mae", -1.0))
    for evaluator in (other, lab.validator):
        evaluator.add_event_handler(Events.COMPLETED, saver)
    lab.each_epoch(lambda: other.run(batches(2, seed=2)), lab.validate).fit(2)


@faulty(savers.global_step_stands_still, says="refused 2")
def test_a_saver_that_counts_epochs_and_is_called_within_them(tmp_path):
    lab = Lab()
    saver = Checkpoint({"net": lab.net}, tmp_path, global_step_transform=global_step_from_engine(lab))
    lab.validator.add_event_handler(Events.COMPLETED, saver)
    lab.add_event_handler(Events.ITERATION_COMPLETED(every=4), lab.validate)
    lab.fit(1)
