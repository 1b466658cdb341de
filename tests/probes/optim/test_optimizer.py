import copy
import io
import random
import warnings

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import LRScheduler, PiecewiseLinear
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import event_recorder as er
from tests.support import classification, needs, needs_cpu_scaler, network, rows, run_steps, validated_training

X = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))


def norms(model):
    return [parameter.grad.double().norm().item() for parameter in model.parameters()]


@pytest.fixture(
    params=[
        "host",
        "deferred",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    ]
)
def device(request, monkeypatch):
    """`deferred` sends CPU tensors the way that an accelerator's go."""
    if request.param == "deferred":
        monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    return "cuda" if request.param == "cuda" else "cpu"


def test_gradients_rates_and_updates_agree_with_an_independent_computation(device):
    model = network().to(device)
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9, nesterov=True, foreach=True)
    expected = {"unclipped": [], "norm": [], "weight": [], "update": []}

    def step():
        model(X.to(device)).square().mean().backward()
        expected["unclipped"] += [nn.utils.clip_grad_norm_(model.parameters(), 0.05).item()] * 2
        expected["norm"] += norms(model)
        before = [parameter.detach().double() for parameter in model.parameters()]
        optimizer.step()
        expected["weight"] += [old.norm().item() for old in before]
        expected["update"] += [(new - old).norm().item() for new, old in zip(model.parameters(), before, strict=True)]
        optimizer.zero_grad()

    recording = run_steps(step, level="all")
    assert rows(recording.grad_stats, "model", "parameter")[:4] == [
        ("model", name) for name, _ in model.named_parameters()
    ]
    assert rows(recording.grad_stats, "norm") == pytest.approx(expected["norm"], rel=1e-5)
    assert rows(recording.grad_stats, "parent_seq") == recording.steps.seq.repeat(4).tolist()
    assert rows(recording.optimizer_steps, "group", "lr") == [(0, 0.1), (1, 0.02)] * 3
    assert rows(recording.optimizer_steps, "norm_before_clip") == pytest.approx(expected["unclipped"])
    assert rows(recording.update_stats, "weight_norm") == pytest.approx(expected["weight"], rel=1e-5)
    assert rows(recording.update_stats, "update_norm") == pytest.approx(expected["update"], rel=1e-5)


def test_numbers_on_a_device_come_back_in_one_transfer_a_step(monkeypatch):
    from event_recorder.probes import emit as transfer

    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    copies, start = [], transfer._start_copies
    monkeypatch.setattr(transfer, "_start_copies", lambda matrices: copies.append(1) or start(matrices))
    monkeypatch.setattr(torch.Tensor, "item", lambda self: pytest.fail("this would wait for the device"))
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        optimizer.zero_grad(set_to_none=False)
        loss = model(batch[0]).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    with er.record() as recording:
        Engine(step).run([(X,)] * 5)
    assert len(copies) == 5 + 1  # and the weights at the end of the run
    assert recording.grad_stats.norm.notna().all()
    assert recording.tensors["mean"].notna().all()


@needs_cpu_scaler
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_gives_unscaled_gradients_and_skipped_steps(device, fused):
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    scaler, expected, factors = torch.amp.GradScaler(device, init_scale=1024), [], iter([1, float("inf"), 1])

    def step():
        optimizer.zero_grad()
        scaler.scale(model(X.to(device)).square().mean() * next(factors)).backward()
        expected.extend(norm / scaler.get_scale() for norm in norms(model) if np.isfinite(norm))
        scaler.step(optimizer)
        scaler.update()

    recording = run_steps(step)
    assert rows(recording.optimizer_steps, "skipped", "scale") == [(False, 1024), (True, 1024), (False, 512)]
    assert recording.grad_stats.norm.dropna().tolist() == pytest.approx(expected, rel=1e-5)
    recording.assert_gradients_finite()


def test_a_closure_gives_the_gradients_that_the_step_starts_from():
    model, seen = network(), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(X).square().mean()
        loss.backward()
        seen.append(norms(model))
        return loss

    recording = run_steps(lambda: optimizer.step(closure), 1)
    assert rows(recording.grad_stats, "norm") == pytest.approx(seen[0], rel=1e-5)
    assert len(recording.backward_calls) == len(seen) > 1


def test_a_subclass_steps_once_and_a_raising_step_does_not_hide_the_next():
    class Fussy(torch.optim.SGD):
        fail = True

        def step(self):
            if self.fail:
                self.fail = False
                raise RuntimeError
            super().step()

    model = network()
    torch.optim.SGD(model.parameters(), 0.1)  # so that both classes are hooked
    optimizer = Fussy(model.parameters(), 0.1)

    def step():
        model(X).sum().backward()
        try:
            optimizer.step()
        except RuntimeError:
            return

    assert rows(run_steps(step).optimizer_steps, "optimizer", "iteration") == [("Fussy", 1), ("Fussy", 2), ("Fussy", 3)]


def test_unusual_parameters(device):
    model = nn.ParameterDict(
        {
            "half_": torch.ones(4, dtype=torch.float16),
            "complex": torch.ones(2, dtype=torch.complex64),
            "empty": torch.ones(0),
            "unused": torch.ones(3),
        }
    ).to(device)
    table, loose = nn.Embedding(10, 2, sparse=True).to(device), torch.ones(2, requires_grad=True, device=device)
    optimizers = [torch.optim.SGD([*model.values(), loose], 0.0), torch.optim.SparseAdam(table.parameters())]

    def step():
        terms = [model["half_"] * 60000, (model["complex"] * (3 + 4j)).real, model["empty"], loose]
        sum(term.float().sum() for term in [*terms, table(torch.tensor([1, 1, 2], device=device))]).backward()
        for optimizer in optimizers:
            optimizer.step()

    found = {
        row[0]: row[1:]
        for row in rows(run_steps(step, 1).grad_stats, "parameter", "has_grad", "norm", "max_abs", "mean")
    }
    assert found == {
        "half_": (True, 120000, 60000, 60000),
        "complex": (True, pytest.approx(50**0.5), 5, 5),
        "empty": (True, 0, None, None),
        "unused": (False, None, None, None),
        "group0.4": (True, pytest.approx(2**0.5), 1, 1),
        "weight": (True, pytest.approx(10**0.5), 2, pytest.approx(0.3)),
    }


def test_a_model_that_the_step_does_not_show_is_found_on_the_heap():
    model = network()
    optimizer, forward = torch.optim.SGD(model.parameters(), 0.1), (model(X) for _ in range(9))
    recording = run_steps(lambda: (next(forward).sum().backward(), optimizer.step()), 1)
    assert rows(recording.grad_stats, "parameter") == ["0.weight", "0.bias", "2.weight", "2.bias"]


@needs("torch", "2.3", "step hooks that outlive torch.compile")
def test_compiled_models_and_optimizers_keep_their_graphs():
    def train():
        torch._dynamo.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        model = torch.compile(network(), backend=backend, fullgraph=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        update = torch.compile(lambda: optimizer.step(), backend=backend)
        Engine(lambda engine, batch: (model(X).sum().backward(), update(), optimizer.zero_grad())).run(range(4))
        return len(graphs), [parameter.tolist() for parameter in model.parameters()]

    expected = train()
    with er.record() as recording:
        assert train() == expected
    assert rows(recording.grad_stats, "parameter") == ["0.weight", "0.bias", "2.weight", "2.bias"] * 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_one_backward_call_and_is_not_recomputed_for_us(reentrant):
    model, calls = network(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    inputs = X.clone().requires_grad_(reentrant)
    recording = run_steps(lambda: checkpoint(model, inputs, use_reentrant=reentrant).sum().backward(), 2)
    assert (len(recording.backward_calls), len(calls)) == (2, 4)


SCHEDULERS = {
    "StepLR": lambda o: lr_scheduler.StepLR(o, 1, 0.5),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "LRScheduler": lambda o: LRScheduler(lr_scheduler.ExponentialLR(o, 0.5)),
    "PiecewiseLinear": lambda o: PiecewiseLinear(o, "lr", [(0, 0.0), (4, 1.0)]),
}


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_scheduler_call_is_one_row(recording, name):
    optimizer, expected = torch.optim.SGD(network().parameters(), 0.1), []
    scheduler = SCHEDULERS[name](optimizer)

    def step(engine, batch):
        before = optimizer.param_groups[0]["lr"]
        scheduler(engine) if callable(scheduler) else scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        expected.append((name, before, optimizer.param_groups[0]["lr"]))

    Engine(step).run(range(4))
    assert rows(recording.scheduler_steps, "scheduler", "before", "after") == expected


def test_torchs_warnings_still_name_the_users_line():
    def warned():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lr_scheduler.StepLR(torch.optim.SGD(network().parameters(), 0.1), 1).step()
        return [(warning.filename, warning.lineno, str(warning.message)) for warning in caught]

    expected = warned()
    with er.record():
        assert warned() == expected != []


def test_weights_rng_and_pickles_are_bit_identical_at_level_all():
    def train():
        random.seed(1)
        np.random.seed(1)
        model = network(nn.BatchNorm1d(12), nn.Dropout(0.3), nn.ReLU())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=17)

        def step(engine, batch):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch[0] + random.random() + np.random.rand()), batch[1])
            loss.backward()
            optimizer.step()
            return loss

        trainer = Engine(step)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
        trainer.run(classification(shuffle=True), max_epochs=2)
        torch.save(copy.deepcopy(model), io.BytesIO())
        held = [sorted(vars(thing)) for thing in (model, model[0].weight, optimizer, scheduler, trainer, trainer.state)]
        weights = {name: value.tolist() for name, value in model.state_dict().items()}
        return weights, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), held

    expected = train()
    with er.record(level="all"):
        assert train() == expected


def test_every_samples_the_first_and_each_nth_iteration():
    with er.record(every=5) as sampled, er.record(level="grads") as full:
        validated_training()
    assert sampled.grad_stats.iteration.unique().tolist() == [1, 5, 10, 15]
    assert sampled.tensors.query("engine == 'trainer'").iteration.unique().tolist() == [1, 5, 10, 15]
    assert (len(sampled.optimizer_steps), len(full.grad_stats), len(full.tensors)) == (16, 64, 0)
