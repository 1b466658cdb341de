from argparse import Namespace
from collections import deque
from functools import partial

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.nn import functional as F

from event_recorder.checks.rules.model import modules
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, Net, batches


@twins(modules.trained_in_eval_mode, subject="lab", iteration=13)
def test_validation_leaves_batch_norm_in_eval_mode(faulty):
    class Trainer(Lab):
        def iterate(self, engine, batch):
            self.update(self.loss(batch))

    lab = Trainer(Net(nn.BatchNorm1d(8)))
    lab.each_epoch(lab.validate, *[] if faulty else [lambda: lab.net.train()]).fit()


@twins(modules.evaluated_in_train_mode, subject="validator", iteration=12)
def test_no_grad_is_taken_for_eval_mode(faulty):
    class Trainer(Lab):
        @torch.no_grad()
        def predict(self, engine, batch):
            return self.net.train(faulty)(batch.x), batch.y

    lab = Trainer(Net(nn.Dropout(0.2)))
    lab.each_epoch(lab.validate).fit()


@twins(modules.graphs_pile_up, subject="output.loss")
def test_a_running_sum_of_losses(faulty):
    class Trainer(Lab):
        total = 0

        def iterate(self, engine, batch):
            self.update(loss := self.loss(batch))
            return {"loss": loss}

        def add_up(self):
            self.total = self.total + (self.state.output["loss"] if faulty else self.state.output["loss"].item())

    lab = Trainer()
    lab.add_event_handler(Events.ITERATION_COMPLETED, lab.add_up)
    lab.fit()


@healthy(modules.trained_in_eval_mode)
def test_batch_norm_frozen_on_purpose():
    class FineTuning(Lab):
        def loss(self, batch):
            self.net.middle.eval()
            return super().loss(batch)

    FineTuning(Net(nn.BatchNorm1d(8))).fit()


@twins(modules.functional_dropout_ignores_eval_mode, subject="validator", says="drops 20%")
def test_functional_dropout_is_not_told_the_mode(faulty):
    class Dropping(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.2) if faulty else F.dropout(x, 0.2, self.training)  # fault

    lab = Lab(Net(Dropping()))
    lab.each_epoch(lab.validate).fit()


@healthy(modules.functional_dropout_ignores_eval_mode)
def test_monte_carlo_dropout():
    class Sampling(Lab):
        @torch.no_grad()
        def predict(self, engine, batch):
            return sum(self.net.eval()(batch.x) for _ in range(8)) / 8, batch.y

    lab = Sampling(Net(join=lambda features: F.dropout(features, 0.1)))
    lab.each_epoch(lab.validate).fit()


@twins(modules.graphs_pile_up, subject="lab")
def test_the_step_sums_a_loss_of_which_it_differentiates_a_share(faulty):
    class Trainer(Lab):
        total = 0

        def update(self, loss):
            self.total += loss if faulty else loss.item()  # fault
            super().update(loss / 2)

    Trainer().fit()


@pytest.mark.parametrize("kept", ["loss", "prediction"])
@faulty(modules.graphs_pile_up)
def test_the_step_appends_to_a_list(kept):
    history = []

    class Trainer(Lab):
        def loss(self, batch):
            prediction = self.net(batch.x)
            loss = F.mse_loss(prediction, batch.y)
            history.append(loss if kept == "loss" else prediction)
            return loss

    Trainer().fit()


@healthy(modules.graphs_pile_up)
def test_a_window_of_recent_losses():
    recent = deque(maxlen=5)

    class Trainer(Lab):
        def update(self, loss):
            recent.append(loss)
            super().update(loss)

    Trainer().fit()


@faulty(modules.trained_in_eval_mode, iteration=1)
def test_a_pretrained_model_comes_in_eval_mode():
    net = Net(nn.Dropout(0.2)).eval()
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    Engine(lambda engine, batch: Lab.update(Namespace(optimizer=optimizer), net(batch.x).square().mean())).run(
        batches()
    )


@faulty(modules.evaluated_in_train_mode)
def test_a_new_model_is_tested_with_its_batch_norm_at_work():
    net = Net(nn.BatchNorm1d(8))
    Engine(torch.inference_mode()(lambda engine, batch: net(batch.x))).run(batches(3))


@faulty(modules.functional_dropout_ignores_eval_mode, says="dropout1d")
def test_a_function_that_the_model_calls_drops_channels():
    Lab(Net(join=partial(F.dropout1d, p=0.5))).validate()
