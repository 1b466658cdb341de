import math
from contextlib import suppress

import pytest
import torch
from ignite.engine import Engine, create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import event_recorder as er
from event_recorder import analysis
from tests.support import needs_cpu_scaler, recorded, rows


def train(bad=None, *, at=(700,), samples=1200, accumulation=1, scaler=None):
    """Batches of 4 in order, so sample 700 is in iteration 176. Returns the losses."""
    torch.manual_seed(0)
    x = torch.randn(samples, 4)
    y = x.sum(1, keepdim=True) + torch.randn(samples, 1)
    if bad is not None:
        y[list(at)] = torch.as_tensor(bad).reshape(-1, 1).float()
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    losses = []

    def step(engine, batch):
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        losses.append(loss.item())
        (scaler.scale(loss) if scaler else loss / accumulation).backward()
        if engine.state.iteration % accumulation == 0:
            (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
            optimizer.zero_grad()
        return losses[-1]

    Engine(step).run(DataLoader(TensorDataset(x, y), 4))
    return losses


@pytest.mark.parametrize("every", [1, "auto:256"])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_spike_keeps_its_batch_and_indices_at_any_stride(every, accumulation):
    with er.record(every=every) as recording:
        losses = train(500, accumulation=accumulation)
    (spike,) = analysis.incidents(recording).itertuples()
    assert (spike.iteration, spike.kind, spike.indices) == (176, "spike", [700, 701, 702, 703])
    assert spike.value == pytest.approx(losses[175])
    assert 0.3 < spike.usual < 5
    assert rows(recording.tensors.query("iteration == 176 and path == '1'"), "max") == [500]
    assert recording.steps.query("177 <= iteration <= 180").detailed.all()


def test_ordinary_noise_is_no_incident():
    assert analysis.incidents(recorded(train)).empty


@needs_cpu_scaler
def test_a_scaler_that_changes_its_scale_is_no_incident():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_factor=64.0, growth_interval=100)
    assert analysis.incidents(recorded(lambda: train(scaler=scaler))).empty


def test_a_nan_that_stays_is_one_incident():
    found = analysis.incidents(recorded(train, math.nan))
    assert rows(found, "iteration", "kind", "quantity") == [(176, "non-finite", "loss")]


def test_an_error_is_an_incident():
    x, y = torch.randn(64, 3), torch.zeros(64, dtype=torch.long)
    y[41] = 7
    model = nn.Linear(3, 2)
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    with er.record() as recording, suppress(IndexError):
        trainer.run(DataLoader(TensorDataset(x, y), 2))
    assert rows(analysis.incidents(recording), "iteration", "kind", "indices") == [(21, "error", [40, 41])]


def test_incidents_are_bounded_and_keep_the_first_and_the_worst():
    at = range(600, 12_000, 600)
    recording = recorded(lambda: train([100] * (len(at) - 2) + [5000, 100], at=at, samples=12_000))
    found = analysis.incidents(recording)
    assert len(found) < len(at)
    assert {at[0], at[-2]} <= {indices[0] for indices in found.indices}


def test_every_view_tells_of_it(cli, tmp_path):
    recording = recorded(train, 500, every="auto:256")
    assert "iteration 176  the loss leapt to" in recording.show()
    assert "samples 700, 701, 702, 703" in str(recording.report())
    trace = recording.trace()
    assert "!! incident at iteration 176: the loss leapt" in trace
    assert "iterations 2-175 (x 174) like the one before" in trace
    for plot in (analysis.plot_loss, analysis.plot_gradient_norm):
        (marks,) = [line for line in plot(recording).lines if line.get_label() == "incident"]
        assert list(marks.get_xdata()) == [176]
