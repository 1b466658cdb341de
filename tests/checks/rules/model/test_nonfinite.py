import pytest
import torch
from ignite.engine import Engine
from ignite.metrics import MeanAbsoluteError
from torch import nn
from torch.nn import functional as F

import event_recorder as er
from event_recorder.checks.rules.model import nonfinite
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, Net, batches
from tests.checks.models import fit, loader, mlp, readings


@twins(nonfinite.batch_is_not_finite, subject="batch.y", iteration=7)
def test_a_missing_target(faulty):
    data = batches()
    data[6].y[3] = float("nan") if faulty else 0
    Lab().fit(data=data)


@healthy(nonfinite.batch_is_not_finite)
def test_masked():
    class Masking(Lab):
        def loss(self, batch):
            known = batch.y.isfinite()
            return (self.net(batch.x)[known] - batch.y[known]).square().mean()

    Masking().fit(data=[Batch(batch.x, batch.y.where(batch.y < 1, torch.nan)) for batch in batches()])


def with_a_zero(faulty=True):
    """The scale is 0 for the samples of iteration 7, which is not inspected."""
    x, y = readings()
    scale = torch.ones(160, 1)
    scale[96:112] = not faulty
    return loader(x, y[:, None], scale, shuffle=False)


@twins(nonfinite.forward_pass_is_not_finite, iteration=7, says="born in Log in 1, from values of 0 to 0")
def test_a_logarithm_inside_a_layer(faulty):
    class Compress(nn.Module):
        def forward(self, x):
            magnitudes = (1 + x.abs()) * self.scale
            logs = magnitudes.log()  # fault
            return logs * x.sign()

    data, model = with_a_zero(faulty), nn.Sequential(nn.Linear(6, 8), Compress(), nn.Linear(8, 1))

    def loss(x, y, scale):
        model[1].scale = scale
        return F.mse_loss(model(x), y)

    fit(model, loss, data)


@faulty(nonfinite.forward_pass_is_not_finite, iteration=7, says="born in Div")
def test_a_mask_of_minus_infinity_is_not_blamed():
    data, model = with_a_zero(), mlp(3)

    def loss(x, y, scale):
        scores = model(x).masked_fill(torch.tensor([False, False, True]), -torch.inf)
        mixed = scores.softmax(1)[:, :1]
        scaled = mixed / scale  # fault
        return (scaled - y).square().mean()

    fit(model, loss, data)


@faulty(nonfinite.forward_pass_is_not_finite, iteration=7, says="in a value that has no gradient")
def test_a_division_that_autograd_does_not_see():
    data, model = with_a_zero(), mlp(1)

    def loss(x, y, scale):
        weight = len(x) / scale.sum()
        errors = (model(x) - y).square()
        return (weight * errors).mean()  # fault

    fit(model, loss, data)


@faulty(nonfinite.forward_pass_is_not_finite, iteration=7, says="born on this line, in first", inspect="7")
def test_inspecting_the_iteration_settles_which_of_two_divisions():
    data, model = with_a_zero(), mlp(1)

    def loss(x, y, scale):
        mask = torch.full((2,), -torch.inf)
        first = len(x) / scale.sum()  # fault
        second = 1 / (1 + scale.mean()) + mask.exp().sum()
        return (first * second * (model(x) - y).square()).mean()

    fit(model, loss, data)


@faulty(nonfinite.forward_pass_is_not_finite, iteration=1, says="The parameter 2.weight was not finite")
def test_weights_that_were_loaded_spoilt():
    data, model = with_a_zero(False), mlp(1)
    model[2].weight.data[0, 0] = torch.nan
    fit(model, lambda x, y, scale: F.mse_loss(model(x), y), data)


@twins(nonfinite.backward_pass_is_not_finite, subject="2.weight", iteration=7, says="the derivative of Sqrt")
def test_the_root_of_zero_among_other_singular_operations(faulty):
    data, model = with_a_zero(faulty), mlp(1)

    def loss(x, y, scale):
        squares = (model(x) - y).square() * scale
        distances = squares.sqrt()  # fault
        return (1 + distances).log().mean()

    fit(model, loss, data)


@faulty(nonfinite.backward_pass_is_not_finite, subject="body.weight", iteration=1)
def test_the_root_of_zero_inside_the_model():
    Lab(Net(join=lambda h: (h - h.max(1, keepdim=True).values).abs().sqrt())).fit()  # fault


@pytest.mark.parametrize("inspect", [None, "7"])
def test_on_a_device_the_command_is_named_that_settles_it(monkeypatch, inspect):
    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    data, model = with_a_zero(), mlp(1)

    def loss(x, y, scale):
        distances = ((model(x) - y).square() * scale).sqrt()
        return (1 + distances).log().mean()

    with er.record(inspect=inspect) as recording:
        fit(model, loss, data, epochs=1)
    (finding,) = recording.check().problems
    line = loss.__code__.co_firstlineno + 1
    if inspect:
        assert (finding.location, "derivative of Sqrt" in finding.message) == (f"{__file__}:{line}", True)
    else:
        assert "IGNITE_DEV_DEBUG_INSPECT=7" in finding.hint


def evaluate(predict, faulty):
    evaluator = Engine(torch.no_grad()(lambda engine, batch: (predict(batch[0], batch[2]), batch[1])))
    MeanAbsoluteError().attach(evaluator, "mae")
    evaluator.run(with_a_zero(faulty))


@twins(nonfinite.metric_is_not_finite, subject="metrics.mae", says="evaluator's iteration 7", inspect="7")
def test_an_evaluator_has_no_graph_and_is_searched_line_by_line(faulty):
    model = mlp(1)

    def predict(x, scale):
        x = x / scale  # fault
        return model(x)

    evaluate(predict, faulty)


@faulty(nonfinite.batch_is_not_finite, subject="batch.x", iteration=130, every="auto:256")
def test_an_infinite_input_in_a_plain_step():
    data = batches(132)
    data[129].x[0, 0] = torch.inf
    Lab().fit(1, data)


@faulty(nonfinite.forward_pass_is_not_finite, iteration=130, every="auto:256")
def test_a_division_by_zero_in_a_plain_step():
    class Dividing(Lab):
        def loss(self, batch):
            return super().loss(batch) / (self.state.iteration != 130)

    Dividing().fit(1, batches(132))


@faulty(nonfinite.metric_is_not_finite, severity="note")
def test_a_ratio_of_two_counts_that_are_zero():
    evaluator = Engine(lambda engine, batch: engine.state.metrics.update(precision=float("nan")))
    evaluator.run([0])
