import pytest
from ignite.engine import Events
from ignite.handlers import EarlyStopping
from ignite.metrics import Loss
from torch.nn.functional import l1_loss

from event_recorder.checks.rules.metrics import stopping
from tests.checks.cases import healthy, twins
from tests.checks.lab import Batch, Lab, batches


@twins(stopping.stopper_sees_one_score_again, subject="EarlyStopping")
def test_patience_is_spent_on_iterations(faulty):
    lab = Lab()
    lab.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, lab.validate)
    stopper = EarlyStopping(3, lambda engine: -lab.validator.state.metrics["mae"], lab)
    lab.add_event_handler(Events.ITERATION_COMPLETED if faulty else Events.EPOCH_COMPLETED, stopper)
    lab.fit()


@healthy(stopping.score_has_the_wrong_sign)
def test_nothing_improves():
    lab = Lab(lr=1e-4)
    stopper = EarlyStopping(2, lambda engine: -engine.state.metrics["mae"], lab, 0.01)
    lab.validator.add_event_handler(Events.COMPLETED, stopper)
    lab.each_epoch(lab.validate).fit(9)
    assert lab.state.epoch == 3


@twins(stopping.stopper_is_called_twice_for_one_model, subject="EarlyStopping")
def test_one_evaluator_for_two_data_sets(faulty):
    lab = Lab()
    stopper = EarlyStopping(1, lambda engine: -engine.state.metrics["mae"], lab)
    lab.validator.add_event_handler(Events.COMPLETED, stopper)  # fault
    lab.each_epoch(lab.validate, *[lambda: lab.validator.run(batches(3, seed=2, scale=3))] * faulty).fit()


@pytest.mark.parametrize("name", ["token_loss", "dice_loss", "accuracy"])
@twins(stopping.score_has_the_wrong_sign, subject="EarlyStopping", severity="error", says="still improving")
def test_a_loss_is_maximised_whatever_it_is_called(faulty, name):
    lab = Lab(lr=0.01)
    Loss(l1_loss).attach(lab.validator, name)
    stopper = EarlyStopping(2.0, lambda engine: engine.state.metrics[name] * (1 if faulty else -1), lab)  # fault
    lab.validator.add_event_handler(Events.COMPLETED, stopper)
    lab.each_epoch(lab.validate).fit()


@pytest.mark.parametrize("name", ["dice_loss", "brier"])
@healthy(stopping.score_has_the_wrong_sign, stopping.score_only_ever_worsens)
def test_a_right_stop_when_validation_gets_worse(name):
    def validate():
        lab.validator.run([Batch(batch.x, -batch.y) for batch in batches(3, seed=1)])

    lab = Lab(lr=0.01)
    Loss(l1_loss).attach(lab.validator, name)
    lab.validator.add_event_handler(Events.COMPLETED, EarlyStopping(2, lambda engine: -engine.state.metrics[name], lab))
    lab.each_epoch(validate).fit(9)
    assert lab.state.epoch == 3


@twins(stopping.score_only_ever_worsens, subject="EarlyStopping", severity="warning")
def test_an_error_that_is_computed_by_hand(faulty):
    def score(engine):  # fault
        return lab.loss(batches(1, seed=1)[0]).item() * (1 if faulty else -1)

    lab = Lab(lr=0.01)
    lab.each_epoch(EarlyStopping(2, score, lab)).fit()


@twins(stopping.own_stopper_ends_an_improving_run, subject="Watch")
def test_a_comparison_the_wrong_way_round(faulty):
    class Watch:
        best, calls = None, 0

        def __call__(self):
            error = lab.validator.state.metrics["mae"]
            if self.best is None or (error > self.best if faulty else error < self.best):
                self.best, self.calls = error, 0
            else:
                self.calls += 1
            if self.calls == 2:
                lab.terminate()

    lab = Lab(lr=0.01)
    lab.each_epoch(lab.validate, Watch()).fit()


@healthy(stopping.own_stopper_ends_an_improving_run)
def test_a_stop_at_a_target():
    def stop_early_with_patience():
        if lab.validator.state.metrics["mae"] < 0.6:
            lab.terminate()

    lab = Lab(lr=0.01)
    lab.each_epoch(lab.validate, stop_early_with_patience).fit(20)
    assert 3 <= lab.state.epoch < 20
