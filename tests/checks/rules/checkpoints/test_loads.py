import copy

import torch

from event_recorder.checks.rules.checkpoints import loads
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, Net


def evaluate(net):
    Lab(net).validate()


def trained(epochs=2):
    lab = Lab()
    lab.fit(epochs)
    return lab.net


@twins(loads.load_leaves_tensors_out, subject="Net", says="module.body.weight")
def test_the_keys_have_a_wrappers_prefix(faulty):
    prefix = "module." if faulty else ""
    state, net = {prefix + key: value for key, value in trained().state_dict().items()}, Net()
    net.load_state_dict(state, strict=False)  # fault


@healthy(loads.load_leaves_tensors_out)
def test_a_second_try_without_the_prefix():
    state, net = trained().state_dict(), Net()
    if net.load_state_dict({f"module.{key}": value for key, value in state.items()}, strict=False).missing_keys:
        net.load_state_dict(state)


@twins(loads.load_leaves_tensors_out, says="body.weight")
def test_a_part_was_renamed(faulty):
    name = "encoder" if faulty else "body"
    state, net = {key.replace("body", name): value for key, value in trained().state_dict().items()}, Net()
    net.load_state_dict(state, strict=False)  # fault


@healthy(loads.load_leaves_tensors_out)
def test_a_new_head_that_is_trained():
    lab = Lab()
    lab.net.load_state_dict({key.replace("head", "fc"): value for key, value in trained().state_dict().items()}, False)
    lab.fit(2)


@twins(loads.weights_reach_no_model, says="net.pt", also=["evaluated-model-not-trained"])
def test_the_state_is_read_and_filtered_away(faulty, tmp_path):
    torch.save(trained().state_dict(), tmp_path / "net.pt")
    net = Net()
    state, saved = net.state_dict(), torch.load(tmp_path / "net.pt")  # fault
    state.update({key: value for key, value in saved.items() if key.startswith("module.") or not faulty})
    net.load_state_dict(state)
    evaluate(net)


@twins(loads.weights_reach_no_model, says="never reached")
def test_the_model_is_made_again_after_the_evaluator(faulty, tmp_path):
    torch.save(trained().state_dict(), tmp_path / "net.pt")
    lab = Lab()
    (Net() if faulty else lab.net).load_state_dict(torch.load(tmp_path / "net.pt"))  # fault
    lab.validate()


@twins(loads.kept_state_is_not_a_copy, subject="Net")
def test_the_best_state_is_kept_by_reference(faulty):
    lab, kept = Lab(), []
    lab.each_epoch(lambda: kept.append(lab.net.state_dict() if faulty else copy.deepcopy(lab.net.state_dict()))).fit(2)
    lab.net.load_state_dict(kept[0])  # fault


@healthy(loads.kept_state_is_not_a_copy)
def test_weights_are_edited_through_their_state_dict():
    lab = Lab()
    lab.fit(2)
    net = lab.net
    state = net.state_dict()
    state["head.weight"].mul_(0.9)
    net.load_state_dict(state)


@healthy(loads.load_leaves_tensors_out)
def test_a_state_that_is_meant_to_hold_a_part():
    net = Net()
    for name, tensor in trained().state_dict().items():
        owner, _, attribute = name.rpartition(".")
        net.get_submodule(owner).load_state_dict({attribute: tensor}, strict=False)
    evaluate(net)


@faulty(loads.kept_state_is_not_a_copy)
def test_a_shallow_copy_of_the_state():
    lab = Lab()
    lab.fit(1)
    kept = {"weights": dict(lab.net.state_dict())}
    lab.fit(2)
    lab.net.load_state_dict(kept["weights"])  # fault


@healthy(loads.kept_state_is_not_a_copy)
def test_a_loader_fills_the_models_own_state_first():
    """Distributed checkpoints load in this way."""
    net = trained()
    saved = copy.deepcopy(net.state_dict())
    state = net.state_dict()
    for name, tensor in state.items():
        tensor.copy_(saved[name])
    net.load_state_dict(state)
