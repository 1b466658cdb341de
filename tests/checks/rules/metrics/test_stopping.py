import pytest
from ignite.engine import Events
from ignite.handlers import EarlyStopping
from ignite.metrics import Loss
from torch.nn.functional import l1_loss

from event_recorder.checks.rules.metrics import stopping
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, batches
from tests.support import needs


@twins(stopping.stopper_sees_one_score_again, subject="EarlyStopping")
def test_patience_is_spent_on_iterations(faulty):
    lab = Lab()
    lab.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, lab.validate)
    stopper = EarlyStopping(3, lambda engine: -lab.validator.state.metrics["mae"], lab)
    lab.add_event_handler(Events.ITERATION_COMPLETED if faulty else Events.EPOCH_COMPLETED, stopper)
    lab.fit()


@healthy(stopping.stopper_has_the_wrong_sign)
def test_nothing_improves():
    lab = Lab(lr=1e-4)
    stopper = EarlyStopping(2, lambda engine: -engine.state.metrics["mae"], lab, 0.01)
    lab.validator.add_event_handler(Events.COMPLETED, stopper)
    lab.each_epoch(lab.validate).fit(9)
    assert lab.state.epoch == 3


@twins(stopping.stopper_compares_different_data, subject="EarlyStopping")
def test_one_evaluator_for_two_data_sets(faulty):
    lab = Lab()
    stopper = EarlyStopping(1, lambda engine: -engine.state.metrics["mae"], lab)
    lab.validator.add_event_handler(Events.COMPLETED, stopper)  # fault
    lab.each_epoch(lab.validate, *[lambda: lab.validator.run(batches(3, seed=2, scale=3))] * faulty).fit()


@pytest.mark.parametrize("name", ["token_loss", "dice_loss", "accuracy"])
@twins(stopping.stopper_has_the_wrong_sign, subject="EarlyStopping", severity="error", says="better when lower")
def test_a_loss_is_maximised_whatever_it_is_called(faulty, name):
    lab = Lab(lr=0.01)
    Loss(l1_loss).attach(lab.validator, name)
    stopper = EarlyStopping(2.0, lambda engine: engine.state.metrics[name] * (1 if faulty else -1), lab)  # fault
    lab.validator.add_event_handler(Events.COMPLETED, stopper)
    lab.each_epoch(lab.validate).fit()


@pytest.mark.parametrize("name", ["dice_loss", "brier"])
@healthy(stopping.stopper_has_the_wrong_sign)
def test_a_right_stop_when_validation_gets_worse(name):
    def validate():
        lab.validator.run([Batch(batch.x, -batch.y) for batch in batches(3, seed=1)])

    lab = Lab(lr=0.01)
    Loss(l1_loss).attach(lab.validator, name)
    lab.validator.add_event_handler(Events.COMPLETED, EarlyStopping(2, lambda engine: -engine.state.metrics[name], lab))
    lab.each_epoch(validate).fit(9)
    assert lab.state.epoch == 3


@twins(stopping.stopper_has_the_wrong_sign, subject="EarlyStopping", severity="warning")
def test_an_error_that_is_computed_by_hand(faulty):
    def score(engine):  # fault
        return lab.loss(batches(1, seed=1)[0]).item() * (1 if faulty else -1)

    lab = Lab(lr=0.01)
    lab.each_epoch(EarlyStopping(2, score, lab)).fit()


def negated_error(engine):
    return -engine.state.metrics["mae"]


@faulty(stopping.stopper_compares_different_data, says="3 times")
def test_the_easier_data_keeps_it_from_ever_stopping():
    lab = Lab()
    lab.validator.add_event_handler(Events.COMPLETED, EarlyStopping(9, negated_error, lab))
    lab.each_epoch(lambda: lab.validator.run(batches(2)), lab.validate).fit(3)


@healthy(stopping.stopper_compares_different_data)
def test_the_evaluator_tests_on_two_more_sets_after_training():
    lab = Lab()
    lab.validator.add_event_handler(Events.COMPLETED, EarlyStopping(9, negated_error, lab))
    lab.each_epoch(lab.validate).fit(2)
    for seed in (2, 3):
        lab.validator.run(batches(3, seed))


@faulty(stopping.stopper_sees_one_score_again)
def test_the_validation_is_run_twice_in_a_row():
    lab = Lab()
    lab.validator.add_event_handler(Events.COMPLETED, EarlyStopping(1, negated_error, lab))
    lab.each_epoch(lab.validate, lambda: lab.validate()).fit()


@needs("pytorch-ignite", "0.5.5", "EarlyStopping.attach")
@twins(stopping.stopper_takes_worse_for_better, says="was reset")
def test_attach_resets_it_whenever_its_engine_starts(faulty):
    lab = Lab()
    EarlyStopping(2, negated_error, lab).attach(lab.validator, reset_engine=None if faulty else lab)  # fault
    lab.each_epoch(lab.validate).fit()


@needs("pytorch-ignite", "0.5.5", "a relative threshold")
@twins(stopping.stopper_takes_worse_for_better, says="took a worse score")
def test_a_negated_loss_under_a_relative_threshold(faulty):
    lab = Lab()
    sign, mode = (-1, "max") if faulty else (1, "min")
    options = {"threshold": 0.01, "threshold_mode": "rel", "mode": mode}
    lab.each_epoch(EarlyStopping(2, lambda _: sign * (1 + 0.005 * lab.state.epoch), lab, **options)).fit()
