"""Healthy training that resembles a fault. Each is named after the kind that it must not be taken for."""

import copy
import time

import pytest
import torch
from ignite.engine import Events
from ignite.handlers import EarlyStopping, create_lr_scheduler_with_warmup
from torch import nn
from torch.optim import lr_scheduler

from tests.checks.lab import Batch, Lab, Net, batches, findings_of

HEALTHY = []
healthy = HEALTHY.append


@healthy
def missing_zero_grad_but_accumulating():
    class Trainer(Lab):
        def update(self, loss):
            (loss / 5).backward()
            if self.state.iteration % 5 == 0:
                self.optimizer.step()
                for parameter in self.net.parameters():
                    parameter.grad = None

    Trainer().fit()


@healthy
def gradients_discarded_but_by_a_gan():
    class Gan(Lab):
        def iterate(self, engine, batch):
            fake = self.net(batch.x)
            critic_optimizer.zero_grad()
            (critic(fake.detach()).sigmoid().mean() - critic(batch.y).sigmoid().mean()).backward()
            critic_optimizer.step()
            self.update(-critic(fake).sigmoid().mean())

    critic = nn.Linear(1, 1)
    critic_optimizer = torch.optim.Adam(critic.parameters())
    Gan().fit()


@healthy
def gradients_discarded_but_by_adversarial_training():
    class Attacked(Lab):
        def loss(self, batch):
            super().loss(Batch(x := batch.x.clone().requires_grad_(), batch.y)).backward()
            return super().loss(Batch(batch.x + 0.1 * x.grad.sign(), batch.y))

    Attacked().fit()


@healthy
def gradients_discarded_but_by_a_look_ahead():
    class Sharpness(Lab):
        def iterate(self, engine, batch):
            self.optimizer.zero_grad()
            self.loss(batch).backward()
            offsets = {parameter: 0.05 * parameter.grad for parameter in self.net.parameters()}
            for parameter, offset in offsets.items():
                parameter.data += offset
            self.optimizer.zero_grad()
            self.loss(batch).backward()
            for parameter, offset in offsets.items():
                parameter.data -= offset
            self.optimizer.step()

    Sharpness().fit()


@healthy
def missing_optimizer_step_but_inside_a_closure():
    class FullBatch(Lab):
        def iterate(self, engine, batch):
            def closure():
                self.optimizer.zero_grad()
                (loss := self.loss(batch)).backward()
                return loss

            return self.optimizer.step(closure).item()

    net = Net()
    FullBatch(net, torch.optim.LBFGS(net.parameters(), 0.1, max_iter=3)).fit(12, batches(1))


@healthy
def parameter_not_in_optimizer_but_frozen_and_then_added():
    def unfreeze():
        lab.optimizer.add_param_group({"params": net.body.requires_grad_(True).parameters()})

    net = Net()
    net.body.requires_grad_(False)
    lab = Lab(net, torch.optim.SGD(net.head.parameters(), 0.05))
    lab.add_event_handler(Events.EPOCH_STARTED(once=3), unfreeze)
    lab.fit()


@healthy
def detached_graph_but_a_moving_average_teacher():
    class Student(Lab):
        def loss(self, batch):
            with torch.no_grad():
                for average, parameter in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                    average.lerp_(parameter, 0.1)
                target = self.teacher(batch.x)
            return super().loss(batch) + (self.net(batch.x) - target).square().mean()

    lab = Student()
    lab.teacher = copy.deepcopy(lab.net).eval()
    lab.fit()


@healthy
def dead_relu_and_exploding_gradients_but_a_head_that_starts_at_zero():
    lab = Lab(Net(nn.ReLU()))
    nn.init.zeros_(lab.net.head.weight)
    lab.fit()


@healthy
def wrong_module_mode_but_batch_norm_frozen_on_purpose():
    class FineTuning(Lab):
        def loss(self, batch):
            self.net.middle.eval()
            return super().loss(batch)

    FineTuning(Net(nn.BatchNorm1d(8))).fit()


@healthy
def non_finite_but_masked():
    class Masking(Lab):
        def loss(self, batch):
            known = batch.y.isfinite()
            return (self.net(batch.x)[known] - batch.y[known]).square().mean()

    Masking().fit(data=[Batch(batch.x, batch.y.where(batch.y < 1, torch.nan)) for batch in batches()])


@healthy
def scheduler_wrong_cadence_but_one_cycle():
    lab = Lab()
    scheduler = lr_scheduler.OneCycleLR(lab.optimizer, 0.05, total_steps=48)
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    lab.fit()


@healthy
def scheduler_wrong_cadence_but_warm_up_from_zero():
    lab = Lab()
    decay = lr_scheduler.ExponentialLR(lab.optimizer, 0.97)
    lab.add_event_handler(Events.ITERATION_STARTED, create_lr_scheduler_with_warmup(decay, 0.0, 10, 0.05))
    lab.fit()


@healthy
def scheduler_no_effect_but_no_plateau_yet():
    lab = Lab()
    scheduler = lr_scheduler.ReduceLROnPlateau(lab.optimizer)
    lab.each_epoch(lab.validate, lambda: scheduler.step(lab.validator.state.metrics["mae"])).fit()


@healthy
def handler_order_but_a_total_that_is_reported_and_then_reset():
    def add(engine):
        engine.state.total += engine.state.output["loss"]

    def reset(engine):
        engine.state.total = 0.0

    lab, totals = Lab(), []
    reset(lab)
    lab.add_event_handler(Events.ITERATION_COMPLETED, add)
    lab.each_epoch(lambda engine: totals.append(engine.state.total), reset).fit()


@healthy
def duplicate_handler_and_repeated_batches_but_two_validation_sets():
    lab = Lab()
    for data in (batches(8, seed=1), batches(8, seed=2)):
        lab.add_event_handler(Events.EPOCH_COMPLETED, lambda data: lab.validator.run(data), data)
    lab.fit()


@healthy
def handler_never_fires_but_a_long_interval_and_an_error_handler():
    lab = Lab()
    lab.add_event_handler(Events.ITERATION_COMPLETED(every=1000), lambda: None)
    lab.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    lab.fit()


@healthy
def early_stopping_misfire_but_nothing_improves():
    lab = Lab(lr=1e-9)
    stopper = EarlyStopping(2, lambda engine: -engine.state.metrics["mae"], lab, 0.01)
    lab.validator.add_event_handler(Events.COMPLETED, stopper)
    lab.each_epoch(lab.validate).fit(9)
    assert lab.state.epoch == 3


@healthy
def data_exhausted_and_stale_epoch_length_but_a_stream_cut_into_epochs():
    Lab().run(iter(batches(40)), max_epochs=4, epoch_length=10)


@healthy
def resume_restarts_but_weights_alone_for_fine_tuning():
    earlier, lab = Lab(), Lab()
    earlier.fit(1)
    lab.net.load_state_dict(earlier.net.state_dict())
    lab.fit(2)


@healthy
def slow_data_and_slow_handler_but_once():
    lab = Lab()
    lab.add_event_handler(Events.COMPLETED, lambda: time.sleep(0.5))
    lab.fit(1, (time.sleep(0.5 * (n == 0)) or batch for n, batch in enumerate(batches(24))))


@healthy
def dead_relu_but_a_bias_that_cancels_out():
    class Siamese(Lab):
        def loss(self, batch):
            return (9 - (self.net(batch.x) - self.net(-batch.x)).abs()).relu().mean()

    Siamese(lr=0.01).fit()


@healthy
def swallowed_exception_but_caught_by_the_step_itself():
    class Skipping(Lab):
        def iterate(self, engine, batch):
            try:
                return super().iterate(engine, batch)
            except RuntimeError:
                return None

    Skipping().fit(data=[*batches(), Batch(torch.ones(3), torch.ones(3))])


@healthy
def unnormalised_inputs_but_batch_norm_follows():
    Lab(Net(nn.BatchNorm1d(8))).fit(data=batches(scale=300))


@pytest.mark.parametrize("experiment", HEALTHY, ids=lambda experiment: experiment.__name__)
def test_no_alarm(experiment, steady_clock):
    assert findings_of(experiment).problems == []
