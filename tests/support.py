"""Small trainings for the tests."""

import os
import socket
from importlib.metadata import version

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from packaging.version import Version
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import event_recorder as er

try:
    from ignite.handlers import ProgressBar as ProgressBar
except ImportError:  # before Ignite 0.5
    from ignite.contrib.handlers import ProgressBar as ProgressBar

#: The beginning of a script that defines `model`, `optimizer`, `loader` (10 batches) and `trainer`.
TRAINING = """
import os, sys, time, torch
from ignite.engine import Engine, Events
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = [(x, x.sum(1, keepdim=True)) for x in torch.randn(10, 8, 4)]
def train_step(engine, batch):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return {"loss": loss.item()}
trainer = Engine(train_step)
"""


def needs(package, oldest, reason):
    """Skips a test under an older version of the package."""
    return pytest.mark.skipif(Version(version(package)) < Version(oldest), reason=f"{package} {oldest}: {reason}")


posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no such thing")
needs_cpu_scaler = needs("torch", "2.4", "GradScaler and fused optimizers on the CPU")


def idle(engine, batch):
    return None


def classification(samples=64, batch_size=8, seed=0, **options):
    x = torch.randn(samples, 6, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long()), batch_size, **options)


def network(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 12), *(middle or [nn.Tanh()]), nn.Linear(12, 2))


def validated_training(epochs=2, lr=0.1, seed=0):
    """A trainer of 8 iterations an epoch, whose handler `validate` runs an evaluator of 2."""
    model = network(seed=seed)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        evaluator.run(classification(16, seed=1))

    trainer.run(classification(), epochs)
    return trainer


def recorded(function, *args, **options):
    with er.record(**options) as recording:
        function(*args)
    return recording


def run_steps(step, iterations=3, **options):
    """Record a step that takes no batch."""
    return recorded(lambda: Engine(lambda engine, batch: step()).run(range(iterations)), **options)


def rows(frame, *columns):
    """The columns as a list of tuples, or of values if there is one, with None for nulls."""
    frame = frame[list(columns)].astype(object)
    found = list(frame.where(frame.notna(), None).itertuples(index=False, name=None))
    return [row[0] for row in found] if len(columns) == 1 else found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*options):
    """The interpreter's arguments that launch two ranks on loopback."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address, *options]


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
