import copy

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine
from ignite.metrics import Average
from torch import nn

from event_recorder.checks.rules.checkpoints import savers as checkpoints
from tests.checks.cases import healthy, twins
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


@twins(checkpoints.score_has_wrong_sign, subject="mae", iteration=12, says="better when lower")
def test_an_error_is_the_score(faulty, tmp_path):
    score = Checkpoint.get_default_score_fn("mae", 1.0 if faulty else -1.0)
    validated(lambda objects, _: Checkpoint(objects, tmp_path, score_function=score))  # fault


@twins(checkpoints.score_falls_as_training_improves, subject="gap", iteration=12)
def test_an_error_of_ones_own_is_the_score(faulty, tmp_path):
    def score(engine):  # fault
        return engine.state.metrics["gap"] * (1 if faulty else -1)

    lab = Lab()
    Average(lambda output: (output[0] - output[1]).abs().mean()).attach(lab.validator, "gap")
    validated(lambda objects, _: Checkpoint(objects, tmp_path, score_function=score), lab=lab)


@healthy(checkpoints.score_falls_as_training_improves, checkpoints.score_has_wrong_sign)
def test_the_first_epoch_really_is_the_best(tmp_path):
    lab = worsening()
    lab.fit(2)
    lab.state.max_epochs = 6
    validated(
        lambda objects, _: Checkpoint(objects, tmp_path, score_function=lambda e: -e.state.metrics["mae"]), 6, lab
    )


@twins(checkpoints.score_is_one_batch, says="lab.state.output.loss")
def test_the_last_training_loss_is_the_score(faulty, tmp_path):
    def score(engine):  # fault
        return -(engine.state.output["loss"] if faulty else engine.state.metrics["loss"])

    lab = Lab()
    Average(lambda output: output["loss"]).attach(lab, "loss")
    lab.each_epoch(Checkpoint({"net": lab.net}, tmp_path, score_function=score)).fit()


@twins(checkpoints.scores_come_from_different_data)
def test_one_evaluator_for_training_and_validation_data(faulty, tmp_path):
    lab = Lab()
    on_training_data = lab.validator if faulty else Engine(lab.predict)
    lab.each_epoch(lambda: on_training_data.run(batches(2, seed=2)))
    score = Checkpoint.get_default_score_fn("mae", -1.0)
    validated(lambda objects, _: Checkpoint(objects, tmp_path, score_function=score), lab=lab)  # fault


@twins(checkpoints.saver_counts_by_evaluator, iteration=24, says="refused 3")
def test_a_saver_on_the_evaluator_without_a_global_step(faulty, tmp_path):
    def saver(objects, lab):
        step = None if faulty else global_step_from_engine(lab)
        return Checkpoint(objects, tmp_path, global_step_transform=step)  # fault

    validated(saver)


@healthy(checkpoints.saver_counts_by_evaluator)
def test_a_saver_called_again_when_the_run_completes(tmp_path):
    lab = Lab()
    lab.add_event_handler(Events.EPOCH_COMPLETED | Events.COMPLETED, Checkpoint({"net": lab.net}, tmp_path))
    lab.fit()


@twins(checkpoints.better_file_is_overwritten, subject="model.pt", iteration=36)
def test_one_name_for_several_files(faulty, tmp_path):
    options = {"score_function": Checkpoint.get_default_score_fn("mae", -1.0), "filename_pattern": "model.pt"}
    validated(lambda objects, _: Checkpoint(objects, tmp_path, n_saved=1 + faulty, **options), lab=worsening())  # fault


@healthy(checkpoints.better_file_is_overwritten)
def test_each_trial_writes_the_same_file(tmp_path):
    options = {"score_function": Checkpoint.get_default_score_fn("mae", -1.0), "filename_pattern": "model.pt"}
    for epochs in (3, 1):
        validated(lambda objects, _: Checkpoint(objects, DiskSaver(tmp_path, require_empty=False), **options), epochs)


@twins(checkpoints.file_called_best_is_not, subject="best_net_4.pt", says="at iteration 24")
def test_the_best_saver_has_no_score(faulty, tmp_path):
    def saver(objects, lab):
        step = global_step_from_engine(lab)
        return Checkpoint(objects, tmp_path, "best" if faulty else "last", global_step_transform=step)  # fault

    validated(saver, lab=worsening())


@twins(checkpoints.file_called_best_is_not, subject="best.pt")
def test_the_comparison_by_hand_is_the_wrong_way_round(faulty, tmp_path):
    errors = []

    def save_if_best(engine):
        errors.append(engine.state.metrics["mae"])
        if errors[-1] == (max if faulty else min)(errors):
            torch.save(lab.net.state_dict(), tmp_path / "best.pt")  # fault

    lab = Lab()
    validated(lambda *_: save_if_best, lab=lab)


@twins(checkpoints.kept_state_is_not_a_copy, subject="Net")
def test_the_best_state_is_kept_by_reference(faulty):
    lab, kept = Lab(), []
    lab.each_epoch(lambda: kept.append(lab.net.state_dict() if faulty else copy.deepcopy(lab.net.state_dict()))).fit(2)
    lab.net.load_state_dict(kept[0])  # fault


@healthy(checkpoints.kept_state_is_not_a_copy)
def test_weights_are_edited_through_their_state_dict():
    lab = Lab()
    lab.fit(2)
    net = lab.net
    state = net.state_dict()
    state["head.weight"].mul_(0.9)
    net.load_state_dict(state)


@twins(checkpoints.score_is_the_trainers_metric, subject="mae")
def test_the_saver_sits_on_the_trainer(faulty, tmp_path):
    lab = Lab()
    Average(lambda output: output["loss"]).attach(lab, "mae")
    saver = Checkpoint({"net": lab.net}, tmp_path, score_function=Checkpoint.get_default_score_fn("mae", -1.0))  # fault
    (lab if faulty else lab.validator).add_event_handler(Events.EPOCH_COMPLETED, saver)
    lab.each_epoch(lab.validate).fit(3)
