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


@twins(loads.load_matches_no_key, subject="Net", says="module.body.weight")
def test_the_keys_have_a_wrappers_prefix(faulty):
    prefix = "module." if faulty else ""
    state, net = {prefix + key: value for key, value in trained().state_dict().items()}, Net()
    net.load_state_dict(state, strict=False)  # fault


@healthy(loads.load_matches_no_key)
def test_a_second_try_without_the_prefix():
    state, net = trained().state_dict(), Net()
    if net.load_state_dict({f"module.{key}": value for key, value in state.items()}, strict=False).missing_keys:
        net.load_state_dict(state)


@twins(loads.load_skips_a_part, says="body.weight")
def test_a_part_was_renamed(faulty):
    name = "encoder" if faulty else "body"
    state, net = {key.replace("body", name): value for key, value in trained().state_dict().items()}, Net()
    net.load_state_dict(state, strict=False)  # fault


@faulty(loads.load_skips_a_part, severity="note", says="head.weight")
def test_a_new_head_is_a_note():
    lab = Lab()
    lab.net.load_state_dict({key.replace("head", "fc"): value for key, value in trained().state_dict().items()}, False)
    lab.fit(2)


@twins(loads.file_is_read_and_not_used, says="net.pt", also=["evaluated-model-not-trained"])
def test_the_state_is_read_and_filtered_away(faulty, tmp_path):
    torch.save(trained().state_dict(), tmp_path / "net.pt")
    net = Net()
    state, saved = net.state_dict(), torch.load(tmp_path / "net.pt")  # fault
    state.update({key: value for key, value in saved.items() if key.startswith("module.") or not faulty})
    net.load_state_dict(state)
    evaluate(net)


@twins(loads.older_training_is_evaluated_again, says="never evaluated")
def test_the_path_of_the_first_training_is_remembered(faulty, tmp_path):
    for epochs in (1, 2):
        torch.save(trained(epochs).state_dict(), tmp_path / f"{epochs}.pt")
        net = Net()
        net.load_state_dict(torch.load(tmp_path / f"{1 if faulty else epochs}.pt"))  # fault
        evaluate(net)


@twins(loads.loaded_weights_are_replaced, subject="net", says="initialised again")
def test_the_model_is_initialised_after_its_load(faulty):
    state, lab = trained().state_dict(), Lab()
    lab.net.load_state_dict(state)  # fault
    for layer in (lab.net.body, lab.net.head) if faulty else (lab.net.head,):
        layer.reset_parameters()
    lab.fit(2)


@healthy(loads.loaded_weights_are_replaced)
def test_the_model_is_rounded_and_pruned_after_its_load():
    state, lab = trained().state_dict(), Lab()
    lab.net.load_state_dict(state)
    weight = lab.net.bfloat16().float().body.weight.data
    weight[weight.abs() < weight.abs().median()] = 0
    lab.fit(2)


@twins(loads.another_instance_is_loaded, says="ran another")
def test_the_model_is_made_again_after_the_evaluator(faulty, tmp_path):
    torch.save(trained().state_dict(), tmp_path / "net.pt")
    lab = Lab()
    (Net() if faulty else lab.net).load_state_dict(torch.load(tmp_path / "net.pt"))  # fault
    lab.validate()
