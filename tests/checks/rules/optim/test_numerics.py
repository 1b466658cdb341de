import torch
from torch import nn

from event_recorder.checks.rules.optim import numerics
from tests.checks.cases import healthy, twins
from tests.checks.lab import Batch, Lab, Net, batches
from tests.support import needs_cpu_scaler


def scaled(scaler_for):
    class Trainer(Lab):
        def update(self, loss):
            scaler = scaler_for(self)
            self.optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(self.optimizer)
            scaler.update()

        def loss(self, batch):
            with torch.autocast("cpu", torch.float16):
                return super().loss(batch)

    return Trainer()


@needs_cpu_scaler
@twins(numerics.scale_is_not_lowered, subject="GradScaler", iteration=1)
def test_a_new_scaler_for_every_step(faulty):
    shared = torch.amp.GradScaler("cpu", 2.0**22)
    scaled(lambda lab: torch.amp.GradScaler("cpu", 2.0**22) if faulty else shared).fit()


@twins(numerics.gradient_norm_keeps_growing, subject="weight")
def test_a_rate_that_a_handler_raises(faulty):
    lab = Lab(Net(nn.Identity()))
    lab.each_epoch(lambda: lab.optimizer.param_groups[0].update(lr=2.0 if faulty else 0.02)).fit()


@twins(numerics.first_layer_gets_large_values, subject="batch", iteration=1)
def test_readings_in_the_hundreds(faulty):
    class Trainer(Lab):
        def loss(self, batch):
            return super().loss(batch if faulty else Batch(batch.x / 300, batch.y))

    Trainer().fit(data=batches(scale=300))


@healthy(numerics.first_layer_gets_large_values)
def test_batch_norm_follows():
    Lab(Net(nn.BatchNorm1d(8))).fit(data=batches(scale=300))


@twins(numerics.gradient_norm_is_huge, iteration=1)
def test_a_loss_in_absurd_units(faulty):
    """Adam takes any scale in its stride, until the squares of the gradients overflow."""

    class Trainer(Lab):
        def loss(self, batch):
            return super().loss(batch) * (1e22 if faulty else 1e10)

    net = Net()
    Trainer(net, torch.optim.Adam(net.parameters(), 0.02)).fit()


@needs_cpu_scaler
@twins(numerics.no_scale_is_low_enough, subject="GradScaler", also=["non-finite"])
def test_gradients_that_overflow_at_any_scale(faulty):
    scaler = torch.amp.GradScaler("cpu", 16.0)
    lab = scaled(lambda lab: scaler)
    lab.net.head.weight.register_hook(lambda gradient: gradient * (torch.inf if faulty else 1))
    lab.fit()
