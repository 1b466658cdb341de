import pytest
import torch
from ignite.engine import Engine
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import event_recorder as er
from event_recorder import analysis
from event_recorder.errors import SettingError
from event_recorder.runtime.schedule import Schedule
from tests.support import TRAINING, posix_only, recorded, rows, run_steps, validated_training


@pytest.fixture(params=["host", "device"])
def anywhere(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())


def test_each_layer_has_the_statistics_of_its_own_output_though_the_next_works_in_place(anywhere):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Sequential(nn.Linear(8, 5), nn.Tanh()))
    x = 20 * torch.randn(16, 4)
    layers = analysis.layers(run_steps(lambda: model(x), 1))
    assert rows(layers, "name", "type", "depth", "is_leaf") == [
        ("model", "Sequential", 0, False),
        ("model.0", "Linear", 1, True),
        ("model.1", "ReLU", 1, True),
        ("model.2", "Sequential", 1, False),
        ("model.2.0", "Linear", 2, True),
        ("model.2.1", "Tanh", 2, True),
    ]
    outputs = [model(x), model[0](x), model[:2](x), model(x), model[2][0](model[:2](x)), model(x)]
    for layer, output in zip(layers.itertuples(), outputs, strict=True):
        output = output.detach()
        expected = output.min(), output.max(), output.mean(), output.std(correction=0), (output == 0).float().mean()
        assert (layer.min, layer.max, layer.mean, layer.std, layer.zeros) == pytest.approx(
            tuple(map(float, expected)), rel=1e-4
        )
        assert (list(layer.shape), layer.dtype) == (list(output.shape), "float32")
    assert rows(layers, "saturated")[:-1] == [None] * 5
    assert 0 < layers.saturated.iloc[-1] == pytest.approx((model(x).abs() > 0.98).float().mean().item())


def test_the_share_of_zeros_is_not_fooled_by_a_stride():
    x = torch.ones(4096, 8)
    x[:, 0] = 0
    model = nn.Identity()
    assert rows(run_steps(lambda: model(x), 1).table("layers"), "zeros") == [pytest.approx(1 / 8, abs=0.01)]


def test_trainers_and_evaluators_are_inspected_with_their_losses():
    recording = recorded(validated_training, 3)
    steps = analysis.layers(recording).query("name == 'model'")
    assert rows(steps[steps.engine == "trainer"], "iteration") == [1, 2, 3, 4, 8, 16]
    assert rows(steps[steps.engine == "evaluator"], "engine_run", "iteration", "training") == [
        (run, iteration, False) for run, iteration in [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)]
    ]
    assert rows(analysis.layers(recording, "trainer", 2), "type")[-1] == "CrossEntropyLoss"
    with pytest.raises(SettingError, match="Did you mean trainer"):
        analysis.layers(recording, "trainr")
    losses = recording.table("losses")
    assert set(rows(losses, "function", "source", "target_path", "target_min", "target_max", "ignored")) == {
        ("cross_entropy", "Addmm", "1", 0, 1, 0)
    }


def test_iterations_can_be_added():
    model = nn.Tanh()
    recording = run_steps(lambda: model(torch.ones(2)), 12, inspect="6-7,11")
    assert rows(recording.table("layers"), "iteration") == [1, 2, 3, 4, 6, 7, 8, 11, 12]


def test_inspections_grow_with_the_logarithm_of_a_run_and_stay_rare_over_many_short_runs():
    def inspected(runs, steps):
        schedule, count = Schedule(), 0
        for _ in range(runs):
            schedule.begin_run()
            for _ in range(steps):
                schedule.begin_step(None, thins=True, is_requested=False)
                count += schedule.is_inspected
        return count

    assert (inspected(1, 2000), inspected(1, 20_000)) == (12, 16)
    assert inspected(6400, 1) < 140


def test_a_cell_in_a_loop_gets_four_rows_and_recomputation_none(monkeypatch):
    monkeypatch.setattr("event_recorder.introspect.torch.autograd.hooks_were_used", False)  # which checkpointing sets
    cell = nn.Linear(2, 2)

    def step(calls):
        x = torch.ones(1, 2, requires_grad=True)
        for _ in range(calls):
            x = checkpoint(cell, x, use_reentrant=False)
        x.sum().backward()

    assert rows(run_steps(lambda: step(50), 1).table("layers"), "call") == [1, 2, 3, 4]
    assert rows(run_steps(lambda: step(1), 1).table("layers"), "call") == [1]


@pytest.mark.parametrize(
    "value",
    [
        lambda: None,
        lambda: "text",
        lambda: {"hidden": (torch.ones(0, 3), torch.ones(2))},
        lambda: torch.ones(2, 2, device="meta"),
        lambda: torch.ones(2, 2, dtype=torch.complex64),
        lambda: torch.ones(2, 2, dtype=torch.bool),
        lambda: torch.ones(2, 2, dtype=torch.bfloat16).T,
        lambda: torch.ones(2, 2).to(torch.float8_e5m2),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.tensor(3),
    ],
)
def test_any_input_and_output_is_taken(value):
    class Passing(nn.Linear):
        def forward(self, x):
            return x

    model = Passing(1, 1)
    assert rows(run_steps(lambda: model(value()), 1).table("layers"), "type") == ["Passing"]


def test_a_hand_written_loss_is_recorded_with_its_lines():
    model, x = nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [3.0, -4.0]])

    def step():
        error = model(x) - 1
        error.abs().mean().backward()

    operations = run_steps(step, 1).operations
    first = step.__code__.co_firstlineno
    assert rows(operations, "operation", "source", "location") == [
        ("Mean", "Abs", f"{__file__}:{first + 2}"),
        ("Abs", "Sub", f"{__file__}:{first + 2}"),
        ("Sub", "Addmm", f"{__file__}:{first + 1}"),
    ]


def test_a_loss_is_measured_without_its_ignored_targets(anywhere):
    logits, target = torch.zeros(4, 3), torch.tensor([2, -100, 1, -100])
    losses = run_steps(lambda: F.cross_entropy(logits.softmax(1), target), 1).table("losses")
    assert rows(losses, "target_min", "target_max", "ignored") == [(1, 2, 0.5)]
    assert losses.class_sum_error[0] < 1e-6 < losses.batch_sum_error[0]


def test_the_layer_that_raised_is_named_at_any_iteration():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    data = [torch.ones(2, 4)] * 6 + [torch.ones(2, 5)]

    def train():
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            Engine(lambda engine, x: model(x).sum().item()).run(data * 2)

    recording = recorded(train)
    assert rows(recording.errors, "iteration", "layer", "layer_inputs") == [(7, "model.1 (Linear)", "float32[2, 5]")]
    assert "in the layer model.1 (Linear), which was given float32[2, 5]" in recording.check()[0].message


@posix_only
def test_a_kill_in_a_forward_pass_keeps_the_layers_that_had_run(script, tmp_path):
    source = """
class Fatal(nn.Module):
    def forward(self, inputs):
        os.kill(os.getpid(), 9)
model.append(Fatal())
trainer.run(loader)
"""
    script(TRAINING + source, status=-9)
    layers = er.load(tmp_path / "ignite_debug").layers
    assert rows(layers, "type") == ["Sequential", "Linear", "Dropout", "Linear", "Fatal"]
    assert layers["std"].notna().tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("where", ["input", "target"])
def test_a_nan_made_in_an_argument_is_not_blamed_on_the_callee(where):
    model = nn.Linear(2, 2)

    def step(engine, x):
        nn.functional.mse_loss(model(x.log() if where == "input" else x), x.log()).backward()

    with er.record(inspect="2") as recording:
        Engine(step).run([torch.ones(3, 2), -torch.ones(3, 2)])
    (origin,) = recording.arrow("nonfinite_origins").to_pylist()
    assert (origin["cause"], origin["operation"], origin["layer"]) == ("line", None, None)
    assert origin["location"].endswith(f":{step.__code__.co_firstlineno + 1}")
