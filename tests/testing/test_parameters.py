import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn

from tests.checks.lab import Lab, Net
from tests.support import idle, recorded


def unfreeze_in_epoch_3():
    net = Net()
    net.body.requires_grad_(False)
    lab = Lab(net)
    lab.add_event_handler(Events.EPOCH_STARTED(once=3), lambda: net.requires_grad_(True))
    lab.fit(4)


@pytest.fixture(scope="module")
def staged():
    return recorded(unfreeze_in_epoch_3)


def test_what_holds_passes(staged):
    staged.assert_parameters_frozen("body", epoch=[1, 2])
    staged.assert_parameters_changed("body.*", "net.head", epoch=range(3, 5), engine="lab")
    staged.assert_parameters_changed("body")
    staged.assert_parameters_changed(epoch="1-4")


@pytest.mark.parametrize(
    ("assertion", "pattern", "epoch", "text"),
    [
        ("frozen", "body", "2-4", "to stay frozen in epoch 2-4.\n  body.weight: changed in epoch 3, 4\n"),
        ("frozen", "body", None, "body.bias: changed in epoch 3, 4"),
        ("changed", "body", [2, 3], "body.weight: stayed as it was in epoch 2, with requires_grad off"),
        ("frozen", "bdy", 1, "no parameter matching 'bdy'"),
        ("frozen", "body", range(1, 10**12), "nothing to look at in epoch 5"),
    ],
)
def test_what_does_not_hold_is_explained(staged, assertion, pattern, epoch, text):
    with pytest.raises(AssertionError, match=text):
        getattr(staged, f"assert_parameters_{assertion}")(pattern, epoch=epoch)


def test_a_parameter_in_no_optimizer_is_seen_and_so_is_a_change_by_hand(recording):
    net = Net()
    net.body.requires_grad_(False)
    net.table = nn.Embedding(5000, 4).requires_grad_(False)
    lab = Lab(net, torch.optim.SGD(net.head.parameters(), 0.1))
    lab.add_event_handler(Events.ITERATION_COMPLETED(once=15), lambda: net.table.weight[1234, 1].add_(0.01))
    lab.add_event_handler(Events.ITERATION_COMPLETED(once=20), lambda: lab.terminate())
    lab.fit(3)
    recording.assert_parameters_frozen("body")
    recording.assert_parameters_frozen("table", epoch=1)
    recording.assert_parameters_changed("table", "head", epoch=2)


def test_weight_decay_moves_a_layer_whose_gradients_were_only_zeroed(recording):
    net = Net()
    lab = Lab(net, torch.optim.AdamW(net.parameters(), 0.01))
    lab.optimizer.zero_grad = lambda: [
        parameter.grad.zero_() for parameter in net.parameters() if parameter.grad is not None
    ]
    lab.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: net.body.requires_grad_(False))
    lab.fit(2)
    with pytest.raises(AssertionError, match="changed in epoch 2, with requires_grad off"):
        recording.assert_parameters_frozen("body", epoch=2)


def test_without_training_there_is_nothing_to_look_at(recording):
    Engine(idle).run([0])
    with pytest.raises(AssertionError, match="nothing to look at"):
        recording.assert_parameters_frozen()


@pytest.mark.parametrize("broken", [float("nan"), 0.0], ids=["loss", "gradient"])
def test_gradients_are_not_finite_just_because_their_step_was_left_out(recording, broken):
    weight = torch.nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.SGD([weight], 0.01)

    def careful_step(engine, batch):
        optimizer.zero_grad()
        (weight * batch).sqrt().backward()
        if weight.grad.isfinite():
            optimizer.step()

    trainer = Engine(careful_step)
    trainer.run([1.0] * 5)
    recording.assert_gradients_finite()
    trainer.run([1.0, 1.0, broken, 1.0, 1.0])
    with pytest.raises(AssertionError, match="backward pass at epoch 1, iteration 3 of trainer met a NaN"):
        recording.assert_gradients_finite()
