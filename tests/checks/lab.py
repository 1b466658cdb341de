"""An experiment in a style of its own: an Engine subclass, dataclass batches and dict outputs."""

from dataclasses import dataclass

import torch
from ignite.engine import Engine, Events
from ignite.metrics import MeanAbsoluteError
from torch import nn

import event_recorder as er


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def batches(count=12, seed=0, scale=1.0):
    inputs = torch.randn(count, 16, 4, generator=torch.Generator().manual_seed(seed))
    return [Batch(x * scale, x[:, :1] - x[:, 1:2]) for x in inputs]


class Net(nn.Module):
    def __init__(self, middle=None, join=lambda features: features):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.middle, self.head = nn.Linear(4, 8), middle or nn.Tanh(), nn.Linear(8, 1)
        self.join = join

    def forward(self, x):
        return self.head(self.join(self.middle(self.body(x))))


class Lab(Engine):
    def __init__(self, net=None, optimizer=None, lr=0.05):
        super().__init__(self.iterate)
        self.net = net or Net()
        self.optimizer = optimizer or torch.optim.SGD(self.net.parameters(), lr)
        self.validator = Engine(self.predict)
        MeanAbsoluteError().attach(self.validator, "mae")

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch.x), batch.y)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def iterate(self, engine, batch):
        self.net.train()
        loss = self.loss(batch)
        self.update(loss)
        return {"loss": loss.item()}

    @torch.no_grad()
    def predict(self, engine, batch):
        self.net.eval()
        return self.net(batch.x), batch.y

    def validate(self):
        self.validator.run(batches(3, seed=1))

    def each_epoch(self, *handlers):
        for handler in handlers:
            self.add_event_handler(Events.EPOCH_COMPLETED, handler)
        return self

    def fit(self, epochs=4, data=None):
        lab = self
        lab.run(batches() if data is None else data, epochs)


def findings_of(experiment, *args, **options):
    with er.record(**options) as recording:
        experiment(*args)
    return recording.check()
