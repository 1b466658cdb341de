import torch
from ignite.engine import Events
from torch import nn

from event_recorder.checks.rules.optim import numerics
from tests.checks.cases import faulty, twins
from tests.checks.lab import Lab, Net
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
@twins(numerics.scaler_keeps_skipping, subject="GradScaler", iteration=1)
def test_a_new_scaler_for_every_step(faulty):
    shared = torch.amp.GradScaler("cpu", 2.0**22)
    scaled(lambda lab: torch.amp.GradScaler("cpu", 2.0**22) if faulty else shared).fit()


@twins(numerics.gradient_norm_keeps_growing, subject="weight")
def test_a_rate_that_a_handler_raises(faulty):
    lab = Lab(Net(nn.Identity()))
    lab.each_epoch(lambda: lab.optimizer.param_groups[0].update(lr=2.0 if faulty else 0.02)).fit()


@needs_cpu_scaler
@twins(numerics.scaler_keeps_skipping, subject="GradScaler", also=["non-finite"])
def test_gradients_that_overflow_at_any_scale(faulty):
    scaler = torch.amp.GradScaler("cpu", 16.0)
    lab = scaled(lambda lab: scaler)
    lab.net.head.weight.register_hook(lambda gradient: gradient * (torch.inf if faulty else 1))
    lab.fit()


@needs_cpu_scaler
@twins(numerics.gradients_are_clipped_while_scaled, subject="GradScaler")
def test_clipping_before_unscaling(faulty):
    class Trainer(Lab):
        def update(self, loss):
            self.optimizer.zero_grad()
            scaler.scale(loss).backward()
            if not faulty:
                scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
            scaler.step(self.optimizer)  # fault
            scaler.update()

    scaler = torch.amp.GradScaler("cpu")
    Trainer().fit()


@faulty(numerics.gradient_norm_keeps_growing)
def test_a_loss_that_is_summed():
    class Trainer(Lab):
        def loss(self, batch):
            return (self.net(batch.x) - batch.y).square().sum()

    Trainer(nn.Linear(4, 1), lr=0.1).fit(1)


@needs_cpu_scaler
@faulty(numerics.gradients_are_clipped_while_scaled)
def test_a_handler_clips_and_a_later_one_unscales():
    class Trainer(Lab):
        def update(self, loss):
            scaler.scale(loss).backward()

    def step():
        scaler.unscale_(lab.optimizer)
        scaler.step(lab.optimizer)
        scaler.update()
        lab.net.zero_grad()

    scaler = torch.amp.GradScaler("cpu", 1024.0)
    lab = Trainer()
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: nn.utils.clip_grad_norm_(lab.net.parameters(), 0.1))
    lab.add_event_handler(Events.ITERATION_COMPLETED, step)
    lab.fit(1)
