"""Other ways to train: sharded, wrapped, without `backward`, inside it, or replayed."""

import threading

import pytest
import torch
from ignite.engine import Engine
from torch import nn

import event_recorder as er
from tests.support import classification, needs, network, rows

FSDP = """
import sys, torch, torch.distributed as dist
import event_recorder as er
from ignite.engine import Engine
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

def sharded(model, version):
    if version == "fsdp2":
        mesh = init_device_mesh("cpu", (2,))
        return [fully_shard(part, mesh=mesh) for part in (model[0], model[2], model)][-1]
    options = {"use_orig_params": version == "fsdp1-original", "auto_wrap_policy": ModuleWrapPolicy([nn.Linear])}
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

def train(version, clears):
    torch.manual_seed(0)
    model = sharded(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)), version)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    def step(engine, inputs):
        loss = nn.functional.cross_entropy(model(inputs), (inputs.sum(1) > 0).long())
        loss.backward()
        optimizer.step()
        if clears:
            optimizer.zero_grad()
        return loss.item()
    torch.manual_seed(dist.get_rank())
    return Engine(step).run(list(torch.randn(8, 16, 6)), 2).output

dist.init_process_group("gloo")
for version in sys.argv[1:]:
    with er.record(f"{version}-keeps"):
        train(version, clears=False)
    with er.record(f"{version}-clears"):
        loss = train(version, clears=True)
    assert loss == train(version, clears=True)
dist.barrier()
dist.destroy_process_group()
"""


def problems(recording):
    return {finding.kind for finding in recording.check(ignore=["slow-data", "slow-handler"]).problems}


@needs("torch", "2.6", "FSDP on the CPU")
def test_fsdp_by_layer_is_healthy_unless_it_keeps_its_gradients(job, tmp_path):
    versions = ["fsdp2", "fsdp1-flat", "fsdp1-original"]
    job(FSDP, *versions, on=None)
    for version in versions:
        healthy = er.load(tmp_path / f"{version}-clears")
        assert (version, healthy.gaps(), problems(healthy)) == (version, [], set())
        assert healthy.grad_stats.sharded.all(), version
        assert "missing-zero-grad" in problems(er.load(tmp_path / f"{version}-keeps")), version


def test_accelerates_optimizer_is_the_one_that_it_wraps(script, tmp_path):
    script("""
        import torch
        from accelerate import Accelerator
        from ignite.engine import Engine
        torch.manual_seed(0)
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.05))
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=40)
        def step(engine, inputs):
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.item()
        Engine(step).run(list(torch.randn(20, 8, 4)), 2)
    """)
    recording = er.load(tmp_path / "ignite_debug")
    assert problems(recording) == set()
    assert recording.optimizer_steps.norm_before_clip.notna().all()
    tables = (recording.optimizer_steps, recording.scheduler_steps, recording.schedulers, recording.parameters)
    assert len({pair for table in tables for pair in rows(table, "optimizer", "optimizer_id")}) == 1


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


@needs("torch", "2.6", "clipping in two calls")
def test_each_optimizer_gets_the_norm_of_its_own_clipping(recording):
    model, norms = network(), []
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model[0], model[2])]

    def step(engine, batch):
        loss_of(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model[0].parameters(), 0.01).item())
        total = nn.utils.get_total_norm([parameter.grad for parameter in model[2].parameters()])
        nn.utils.clip_grads_with_norm_(list(model[2].parameters()), 0.01, total)
        norms.append(total.item())
        for optimizer in optimizers:
            optimizer.step()

    Engine(step).run(classification(16))
    assert rows(recording.optimizer_steps, "norm_before_clip") == pytest.approx(norms)


def test_gradients_of_parameters_are_training_and_those_of_inputs_are_not(recording):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.2)

    def step(engine, batch):
        inputs = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        loss = loss_of(model, batch) + 0.01 * slope.square().mean()
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad = gradient
        optimizer.step()
        return loss.item()

    Engine(step).run(classification(), 4)
    assert rows(recording.backward_calls, "function") == ["grad"] * 32
    assert problems(recording) == set()


def test_a_step_on_autograds_thread_lies_inside_its_backward_call(recording):
    model = nn.Linear(6, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def on_another_thread(_):  # as on CUDA
        thread = threading.Thread(target=lambda: (optimizer.step(), optimizer.zero_grad()))
        thread.start()
        thread.join()

    model.weight.register_post_accumulate_grad_hook(on_another_thread)
    Engine(lambda engine, batch: loss_of(model, batch).backward()).run(classification(24))
    calls = rows(recording.backward_calls, "iteration", "seq")
    assert rows(recording.optimizer_steps, "iteration", "parent_seq") == calls
    assert rows(recording.grad_stats, "iteration", "parent_seq") == calls


@pytest.mark.parametrize("clips", [False, True])
def test_a_closure_with_two_backward_calls_gives_their_sum(recording, clips):
    model, norms = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        def closure():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            model[0].weight.square().sum().backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            norms.extend(parameter.grad.norm().item() for parameter in model.parameters())

        optimizer.step(closure)

    Engine(step).run(classification(16))
    assert rows(recording.grad_stats, "norm") == pytest.approx(norms, rel=1e-5)


@pytest.fixture
def cuda_graphs_on_the_cpu(monkeypatch):
    """A graph that computes what it was given, where no hook can see it."""

    class Graph:
        is_capturing = False

        def capture_begin(self):
            Graph.is_capturing = True

        def capture_end(self):
            Graph.is_capturing = False

        def replay(self):
            self.kernels()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for module in ("backward", "optimizer"):
        monkeypatch.setattr(f"event_recorder.probes.optim.{module}.can_measure", lambda: not Graph.is_capturing)


def test_replaying_a_captured_step_is_training(cuda_graphs_on_the_cpu):
    model, inputs = nn.Linear(4, 1, bias=False), torch.zeros(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @torch.no_grad()
    def kernels():
        errors = inputs @ model.weight.T - inputs.sum(1, keepdim=True)
        model.weight.grad.copy_(errors.T @ inputs / 4)
        model.weight -= 0.1 * model.weight.grad
        loss.copy_(errors.square().mean())

    def step(engine, batch):
        inputs.copy_(batch)
        graph.replay()
        return loss.item()

    with er.record() as recording:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        model(inputs).sum().backward()
        optimizer.step()
        graph.capture_end()
        graph.kernels, loss = kernels, torch.zeros(())
        Engine(step).run(list(torch.randn(20, 8, 4)), 2)
    assert rows(recording.backward_calls, "function", "iteration") == [("replay", n) for n in range(1, 41)]
    assert rows(recording.optimizer_steps, "iteration") == rows(recording.grad_stats, "iteration") == [*range(1, 41)]
    assert problems(recording) == set()
