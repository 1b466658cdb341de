import copy
import sys
from types import ModuleType

import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Average, Loss, TopKCategoricalAccuracy
from torch import nn
from torch.nn import functional as F

from event_recorder.checks.rules.metrics import evaluations
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, Net, batches
from tests.checks.supervised import blobs, ordered, shuffled


def with_a_copy():
    lab = Lab()
    twin = copy.deepcopy(lab.net)
    return lab, twin, create_supervised_evaluator(twin, prepare_batch=lambda batch, **_: (batch.x, batch.y))


@twins(evaluations.evaluator_has_other_weights, says="all 2 runs")
def test_the_path_of_the_first_training_is_remembered(faulty, tmp_path):
    for epochs in (1, 2):
        lab = Lab()
        lab.fit(epochs)
        torch.save(lab.net.state_dict(), tmp_path / f"{epochs}.pt")
        net = Net()
        net.load_state_dict(torch.load(tmp_path / f"{1 if faulty else epochs}.pt"))
        Lab(net).validate()


@twins(evaluations.evaluator_has_other_weights, subject="evaluator", says="all 4 runs")
def test_a_copy_that_is_never_refreshed_and_a_moving_average(faulty):
    @torch.no_grad()
    def validate():
        for average, parameter in zip([] if faulty else twin.parameters(), lab.net.parameters(), strict=False):
            average.lerp_(parameter, 0.5)
        evaluator.run(batches(2, seed=1))

    lab, twin, evaluator = with_a_copy()
    lab.each_epoch(validate).fit()


@twins(evaluations.evaluator_has_other_weights, subject="evaluator")
def test_a_final_test_of_a_copy_from_before_training(faulty):
    lab, twin, evaluator = with_a_copy()
    lab.fit()
    if not faulty:
        twin.load_state_dict(lab.net.state_dict())
    evaluator.run(batches(2, seed=1))


@healthy(evaluations.evaluator_has_other_weights)
def test_the_untrained_model_as_a_baseline():
    lab, _, evaluator = with_a_copy()
    lab.fit()
    evaluator.run(batches(2, seed=1))
    lab.validate()


@twins(evaluations.evaluator_has_other_weights, says="neither trained nor loaded")
def test_a_checkpoint_is_loaded_only_if_its_path_exists(faulty, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", ModuleType("accelerate"))  # an import hides nothing
    lab = Lab()
    lab.each_epoch(lab.validate).fit()
    torch.save(lab.net.state_dict(), tmp_path / "net.pt")
    tester = Lab()
    nn.init.normal_(tester.net.head.weight)
    if (path := tmp_path / ("model.pt" if faulty else "net.pt")).exists():
        tester.net.load_state_dict(torch.load(path))
    tester.validate()


@healthy(evaluations.evaluator_has_other_weights)
def test_an_average_made_by_hand_is_evaluated_at_the_end():
    lab, average = Lab(), Lab()

    @torch.no_grad()
    def update():
        for ours, theirs in zip(average.net.parameters(), lab.net.parameters(), strict=True):
            ours.lerp_(theirs, 0.5)

    lab.add_event_handler(Events.ITERATION_COMPLETED, update)
    lab.each_epoch(lab.validate).fit()
    average.validate()


def classify(metrics, predict=None, labels=lambda y: y):
    """Trains for 64 steps. `predict` takes the model and the inputs of an evaluated batch."""
    x, y = blobs(256)
    held_x, held_y = blobs(192, seed=1)
    model = nn.Linear(20, 4)
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.5), F.cross_entropy)
    evaluator = Engine(
        torch.no_grad()(lambda engine, batch: ((predict or nn.Module.__call__)(model, batch[0]), batch[1]))
    )
    for name, metric in metrics.items():
        metric.attach(evaluator, name)
    validation = ordered(held_x, labels(held_y), size=96)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=2), lambda: evaluator.run(validation))
    trainer.run(shuffled(x, y), 8)


def own_accuracy():
    return Average(lambda output: (output[0].argmax(1) == output[1]).float().mean())


@twins(evaluations.evaluation_does_not_improve, says="accuracy was 0")
def test_the_validation_labels_are_numbered_in_another_way(faulty):
    classify({"accuracy": Accuracy()}, labels=lambda y: (y + faulty) % 4)


@twins(evaluations.evaluation_does_not_improve, says="in all 4 runs")
def test_a_cast_flattens_the_scores(faulty):
    classify({"loss": Loss(F.cross_entropy)}, lambda model, x: (model(x) / 100).long().float() if faulty else model(x))


@twins(evaluations.evaluation_does_not_improve, says="hits")
def test_an_accuracy_of_ones_own_stays_at_chance(faulty):
    classify({"hits": own_accuracy()}, lambda model, x: model(x.roll(int(faulty), 0)))


@healthy(evaluations.evaluation_does_not_improve)
def test_scores_that_are_good_from_the_start_and_a_count():
    count = Average(lambda output: float(len(output[1])))
    error = Loss(lambda scores, y: scores.new_zeros(()))
    classify({"top": TopKCategoricalAccuracy(4), "hits": own_accuracy(), "count": count, "error": error})


@twins(evaluations.batch_norm_never_saw_data, subject="validator")
def test_a_moving_average_leaves_out_the_buffers(faulty):
    @torch.no_grad()
    def update():
        pairs = [net.parameters() if faulty else net.state_dict().values() for net in (average.net, lab.net)]
        for ours, theirs in zip(*pairs, strict=True):
            if ours.is_floating_point():
                ours.lerp_(theirs, 0.5)

    lab = Lab(Net(nn.BatchNorm1d(8)))
    average = Lab(copy.deepcopy(lab.net))
    lab.each_epoch(update, average.validate).fit(2)


@faulty(evaluations.batch_norm_never_saw_data)
def test_only_the_parameters_are_saved():
    lab = Lab(Net(nn.BatchNorm1d(8)))
    lab.fit(1)
    tester = Lab(Net(nn.BatchNorm1d(8)))
    tester.net.load_state_dict(dict(lab.net.named_parameters()), strict=False)
    tester.validate()
