import itertools

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer

from event_recorder.checks.rules.engine.incidents import loss_or_gradient_leaps
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, batches, findings_of


def with_one(changed, at=70, count=120):
    data = batches(count)
    data[at - 1] = changed(data[at - 1])
    return data


@twins(loss_or_gradient_leaps, iteration=70, says="batch.y held values from")
def test_targets_in_another_unit(faulty):
    Lab(lr=0.02).fit(1, with_one(lambda batch: Batch(batch.x, batch.y * (30 if faulty else 1))))


@faulty(loss_or_gradient_leaps, iteration=130, says="The batch was short: 2 samples instead of 16", every="auto:256")
def test_an_input_far_out_of_range_in_a_plain_step():
    Lab(lr=0.02).fit(1, with_one(lambda batch: Batch(batch.x[:2] * 100, batch.y[:2] * 9), at=130, count=200))


@faulty(loss_or_gradient_leaps, iteration=81, says="first step after a state was loaded", also=["not-learning"])
def test_a_load_that_the_loss_never_gets_over():
    lab = Lab()
    untrained = {name: value.clone() for name, value in lab.net.state_dict().items()}

    @lab.on(Events.ITERATION_COMPLETED(once=80))
    def go_back():
        lab.net.load_state_dict(untrained)
        lab.optimizer.param_groups[0]["lr"] = 1e-4

    lab.fit(1, batches(140))


@faulty(loss_or_gradient_leaps, severity="note", says="The gradients rose most in")
def test_a_leap_with_ordinary_inputs_is_a_note():
    Lab().fit(1, with_one(lambda batch: Batch(batch.x, -batch.y)))


@faulty(loss_or_gradient_leaps, severity="note", says="learning rate had just risen")
def test_a_rate_that_starts_again_is_at_most_a_note():
    lab = Lab()

    def rate(step):
        return {100: 30, 101: 30}.get(step, 1 - step / 200)

    schedule = torch.optim.lr_scheduler.LambdaLR(lab.optimizer, rate)
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: schedule.step())
    lab.fit(1, batches(160))


@healthy(loss_or_gradient_leaps)
def test_a_rare_large_reward():
    episodes = with_one(lambda batch: Batch(batch.x, batch.y * 30))
    Lab(lr=0.02).run(itertools.chain(episodes), epoch_length=120)


def test_a_sample_that_wrecks_a_good_run_is_not_blamed_on_the_rate():
    torch.manual_seed(0)
    x = torch.randn(100, 20, 10)
    y = (x @ torch.randn(10, 3)).argmax(2)
    x[95, 0] *= -100
    model = torch.nn.Linear(10, 3)
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.3), torch.nn.CrossEntropyLoss())
    found = findings_of(trainer.run, list(zip(x, y, strict=True))).problems
    assert [(finding.kind, finding.iteration) for finding in found] == [("spike", 96)]


def severities_when_the_loss_is(values, steps_for_each=1):
    weight = torch.nn.Parameter(torch.zeros(()))

    def step(engine, _):
        count, rest = divmod(engine.state.iteration - 1, steps_for_each)
        if not rest:
            (weight + values[count]).backward()

    found = findings_of(Engine(step).run, range(len(values) * steps_for_each))
    spikes = [each for finding in found for each in (finding, *finding.effects) if each.kind == "spike"]
    return [spike.severity for spike in spikes]


@pytest.mark.parametrize(
    ("afterwards", "steps_for_each", "severity"),
    [([8.0] * 64, 1, "warning"), ([1.0] * 32 + [8.0] * 32, 1, "note"), ([8.0] * 64, 5, "note")],
    ids=["it stays up", "it comes back and rises later", "it learns after each episode"],
)
def test_a_loss_that_ends_high_is_a_warning_only_if_the_leap_left_it_there(afterwards, steps_for_each, severity):
    assert severities_when_the_loss_is([1.0] * 40 + [50.0, *afterwards], steps_for_each) == [severity]


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_task_that_is_made_harder_is_at_most_a_note(epochs):
    weight = torch.nn.Parameter(torch.zeros(()))
    trainer = Engine(lambda engine, _: (weight + (1.0 if engine.state.iteration <= 40 else 20.0)).backward())
    if epochs == 1:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=40), lambda: trainer.set_data(range(120)))
    (spike,) = [one for one in findings_of(trainer.run, range(120 // epochs), epochs) if one.kind == "spike"]
    assert spike.severity == "note"
    assert ("given other data" if epochs == 1 else "first step of epoch 2") in spike.message


def test_the_hint_is_a_command_that_saves_it():
    (finding,) = findings_of(Lab(lr=0.02).fit, 1, with_one(lambda batch: Batch(batch.x, batch.y * 30))).problems
    assert "\n    IGNITE_DEV_DEBUG=1 IGNITE_DEV_DEBUG_SAVE=incidents python " in str(finding)
