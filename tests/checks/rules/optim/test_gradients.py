import torch
from ignite.engine import Engine
from torch import nn

from event_recorder.checks.rules.optim import gradients
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, Net, batches


@twins(gradients.gradient_is_kept_after_step, subject="head", iteration=2)
def test_only_the_body_is_cleared(faulty):
    class Trainer(Lab):
        def update(self, loss):
            (self.net.body if faulty else self.net).zero_grad(set_to_none=False)
            loss.backward()
            self.optimizer.step()

    Trainer(lr=0.01).fit()


@twins(gradients.iterations_never_reach_a_step, subject="SGD", iteration=1)
def test_cleared_between_backward_and_step(faulty):
    class Trainer(Lab):
        def update(self, loss):
            actions = [loss.backward, self.optimizer.step]
            actions.insert(1 if faulty else 2, self.net.zero_grad)
            for action in actions:
                action()

    Trainer().fit()


@twins(gradients.optimizer_never_steps, subject="SGD", iteration=1)
def test_the_step_waits_for_a_counter_that_never_comes(faulty):
    class Trainer(Lab):
        def update(self, loss):
            loss.backward()
            if self.state.iteration % 4 == (4 if faulty else 0):
                self.optimizer.step()
                self.optimizer.zero_grad()

    Trainer(lr=0.01).fit()


@healthy(gradients.gradient_is_kept_after_step)
def test_accumulating():
    class Trainer(Lab):
        def update(self, loss):
            (loss / 5).backward()
            if self.state.iteration % 5 == 0:
                self.optimizer.step()
                for parameter in self.net.parameters():
                    parameter.grad = None

    Trainer().fit()


@twins(gradients.iterations_never_reach_a_step, subject="SGD")
def test_a_second_engine_that_never_steps_measures_in_eval_mode_and_is_broken_in_train_mode(faulty):
    def take_gradients(engine, batch):
        lab.net.train(faulty)
        lab.optimizer.zero_grad()
        lab.loss(batch).backward()

    lab = Lab(Net(nn.Dropout(0.1)))
    lab.fit()
    Engine(take_gradients).run(batches(seed=1))


@healthy(gradients.iterations_never_reach_a_step)
def test_a_gan():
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


@healthy(gradients.iterations_never_reach_a_step)
def test_adversarial_training():
    class Attacked(Lab):
        def loss(self, batch):
            super().loss(Batch(x := batch.x.clone().requires_grad_(), batch.y)).backward()
            return super().loss(Batch(batch.x + 0.1 * x.grad.sign(), batch.y))

    Attacked().fit()


@healthy(gradients.iterations_never_reach_a_step)
def test_a_look_ahead():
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


@healthy(gradients.optimizer_never_steps)
def test_inside_a_closure():
    class FullBatch(Lab):
        def iterate(self, engine, batch):
            def closure():
                self.optimizer.zero_grad()
                (loss := self.loss(batch)).backward()
                return loss

            return self.optimizer.step(closure).item()

    net = Net()
    FullBatch(net, torch.optim.LBFGS(net.parameters(), 0.1, max_iter=3)).fit(12, batches(1))


@twins(gradients.iterations_never_reach_a_step, subject="SGD", iteration=1, says="36 of 48")
def test_accumulation_that_clears_every_time(faulty):
    class Trainer(Lab):
        def update(self, loss):
            if faulty or self.state.iteration % 4 == 1:
                self.optimizer.zero_grad()
            (loss / 4).backward()
            if self.state.iteration % 4 == 0:
                self.optimizer.step()

    Trainer().fit()


@twins(gradients.optimizer_stops_stepping, subject="SGD", says="took 1 step,")
def test_a_comparison_where_a_remainder_was_meant(faulty):
    class Trainer(Lab):
        def update(self, loss):
            (loss / 4).backward()
            if (self.state.iteration == 4) if faulty else (self.state.iteration % 4 == 0):
                self.optimizer.step()
                self.optimizer.zero_grad()

    Trainer().fit()


@twins(gradients.gradient_is_kept_after_update_by_hand, subject="head.bias", iteration=2)
def test_gradient_descent_by_hand_with_accumulation(faulty):
    def step(engine, batch):
        nn.functional.mse_loss(net(batch.x), batch.y).backward()  # fault
        if engine.state.iteration % 2 == 0:
            for parameter in net.parameters():
                parameter.data -= 0.02 * parameter.grad
            if not faulty:
                net.zero_grad()

    net = Net()
    Engine(step).run(batches(), 3)


@healthy(gradients.gradient_is_kept_after_update_by_hand)
def test_gradients_are_summed_over_a_data_set_to_rank_the_weights():
    net = Net()
    Engine(lambda engine, batch: net(batch.x).abs().mean().backward()).run(batches(24))


@faulty(gradients.gradient_is_kept_after_step, every="auto:256")
def test_zero_grad_is_named_and_not_called():
    class Trainer(Lab):
        def update(self, loss):
            self.optimizer.zero_grad  # noqa: B018
            loss.backward()
            self.optimizer.step()

    Trainer(lr=1e-3).fit(1, batches(120))


@healthy(gradients.gradient_is_kept_after_step, gradients.iterations_never_reach_a_step, every="auto:256")
def test_accumulating_over_more_steps_than_a_burst_has(monkeypatch):
    class Trainer(Lab):
        def update(self, loss):
            (loss / 9).backward()
            if self.state.iteration % 9 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()

    monkeypatch.setattr("event_recorder.runtime.schedule.FIRST_STEPS", 1)
    Trainer().fit(6, batches(25))


@faulty(gradients.gradient_is_kept_after_update_by_hand)
def test_an_update_under_no_grad_in_every_step():
    class Trainer(Lab):
        def update(self, loss):
            loss.backward()
            with torch.no_grad():
                for parameter in self.net.parameters():
                    parameter.sub_(parameter.grad, alpha=0.002)

    lab = Trainer()
    del lab.optimizer
    lab.fit(2)


@faulty(gradients.optimizer_never_steps, subject="Adam")
def test_the_second_optimizer_is_forgotten():
    net = Net()
    lab = Lab(net, torch.optim.SGD(net.head.parameters(), 0.05))
    lab.second = torch.optim.Adam(net.body.parameters())
    lab.fit(1)


@faulty(gradients.optimizer_stops_stepping, says="took 3 steps")
def test_the_step_is_indented_under_the_warm_up():
    class Trainer(Lab):
        def update(self, loss):
            self.optimizer.zero_grad()
            loss.backward()
            if self.state.iteration <= 3:
                self.optimizer.step()

    Trainer().fit()
