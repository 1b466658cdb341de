"""Which number is the loss."""

import pytest
import torch
from ignite.engine import Engine, create_supervised_trainer
from torch import nn

from event_recorder import analysis
from event_recorder.reports.learning import learning
from event_recorder.views.tables import each_process
from tests.support import classification, needs_cpu_scaler, network, recorded, rows, run_steps, validated_training
from tests.workloads import gan


def named(recording, kind="losses"):
    return {facts["name"]: facts["last"] for facts in learning(each_process(recording)[0])[kind]}


def test_the_loss_is_named_after_its_output_and_the_others_are_outputs():
    weight = torch.ones(1, requires_grad=True)

    def step():
        (weight * 3).sum().backward()
        return {"accuracy": 0.5, "loss_of_one_term": 1.0, "total": 3.0}

    recording = run_steps(step)
    assert named(recording) == {"total": 3}
    assert named(recording, "outputs") == {"accuracy": 0.5, "loss_of_one_term": 1}


def test_without_backward_passes_only_a_name_or_a_bare_number_makes_a_loss():
    outputs = [{"accuracy": 0.5}, {"accuracy": 0.5, "val_loss": 2.0}, 2.0]
    found = [named(recorded(Engine(lambda engine, batch: batch).run, [output])) for output in outputs]
    assert found == [{}, {"val_loss": 2}, {"loss": 2}]


def test_ignites_accumulation_is_undone():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), gradient_accumulation_steps=4)
    recording = recorded(trainer.run, classification())
    assert named(recording) == {"loss": pytest.approx(trainer.state.output)}
    assert named(recording, "outputs") == {}


def test_the_passes_for_one_optimizer_add_up_and_those_of_adversaries_are_apart():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0)

    def step():
        (weight * 2).sum().backward()
        (weight * 3).sum().backward()
        optimizer.step()

    assert list(named(run_steps(step)).values()) == [5]
    recording = recorded(gan)
    assert list(named(recording)) == ["errD", "errG"]
    assert analysis.iterations(recording).loss.iloc[-1] == pytest.approx(sum(named(recording).values()))


def test_the_loss_of_l_bfgs_is_the_one_that_its_step_gives():
    weight = torch.full((1,), 3.0, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], 0.1)

    def closure():
        optimizer.zero_grad()
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert named(run_steps(lambda: optimizer.step(closure).item(), 1)) == {"loss": 9}


def test_passes_that_show_no_number_have_the_loss_that_the_step_returns():
    weight = torch.ones(2, requires_grad=True)

    def step(engine, size):
        losses = weight * size
        if engine.state.iteration <= 2:
            losses.sum().backward()
        else:
            losses.backward(torch.ones(2))
        return {"accuracy": 0.5, "total": losses.sum().item()}

    assert rows(analysis.iterations(recorded(Engine(step).run, [4, 3, 2, 1])), "loss") == [8, 6, 4, 2]


def test_a_run_whose_outputs_were_not_recorded_keeps_the_name_and_the_size_of_the_loss():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0)

    def step(engine, output):
        (weight.sum() * 6 / 2).backward()
        if engine.state.iteration % 2 == 0:
            optimizer.step()
        return output

    trainer = Engine(step)
    recording = recorded(lambda: [trainer.run([output] * 2) for output in ({"total": 6.0}, None)])
    assert named(recording) == {"total": 6}
    assert rows(analysis.iterations(recording), "loss") == [6] * 4


@needs_cpu_scaler
def test_a_pass_whose_scale_is_not_known_is_left_out():
    weight = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu", init_scale=2.0**100)

    def step(engine, size):
        scaler.scale(weight.sub(1).mul(size).add(2).sum()).backward()
        if engine.state.iteration == 1:
            scaler.step(optimizer)
            scaler.update()

    assert rows(analysis.iterations(recorded(Engine(step).run, [1e30, 1.0])), "loss") == [2, None]


def test_an_evaluator_that_calls_backward_does_not_give_the_result():
    def attacked():
        validated_training()
        image = torch.ones(1, requires_grad=True)
        Engine(lambda engine, batch: (image * 99).sum().backward()).run(range(3))

    table = analysis.compare([recorded(attacked), recorded(validated_training)], check=False)
    assert (table.loss.nunique(), table.iterations.tolist()) == (1, [16, 16])


def test_any_table_joins_to_iterations_on_its_key():
    recording = recorded(validated_training)
    outputs = recording.tensors.query("source == 'output'")
    both = analysis.iterations(recording).merge(outputs, on=analysis.ITERATION_KEY)
    assert len(both) == 16
    assert both.loss.tolist() == both["mean"].tolist()
