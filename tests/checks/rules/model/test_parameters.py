import copy

import torch
from ignite.engine import Events
from torch import nn

from event_recorder.checks.rules.model import parameters
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, Net


@twins(parameters.parameter_has_no_optimizer, subject="head.weight", iteration=1)
def test_the_head_is_replaced_after_the_optimizer_is_made(faulty):
    lab = Lab()
    lab.net.head = nn.Linear(8, 1)
    if not faulty:
        lab.optimizer = torch.optim.SGD(lab.net.parameters(), 0.05)
    lab.fit()


@twins(parameters.parameter_gets_no_gradient, subject="body.weight", iteration=1)
def test_features_go_through_numpy(faulty):
    Lab(Net(join=lambda h: torch.from_numpy(h.detach().numpy().clip(-1, 1)) if faulty else h.clip(-1, 1))).fit()


@twins(parameters.gradient_is_zero_behind_rectifier, subject="body.weight", iteration=1)
def test_a_bias_that_silences_the_layer(faulty):
    lab = Lab(Net(nn.ReLU()))
    nn.init.constant_(lab.net.body.bias, -9 if faulty else 0)
    lab.fit()


@healthy(parameters.parameter_has_no_optimizer)
def test_frozen_and_then_added():
    def unfreeze():
        lab.optimizer.add_param_group({"params": net.body.requires_grad_(True).parameters()})

    net = Net()
    net.body.requires_grad_(False)
    lab = Lab(net, torch.optim.SGD(net.head.parameters(), 0.05))
    lab.add_event_handler(Events.EPOCH_STARTED(once=3), unfreeze)
    lab.fit()


@healthy(parameters.parameter_gets_no_gradient)
def test_a_moving_average_teacher():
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


@healthy(parameters.gradient_is_zero_behind_rectifier)
def test_a_head_that_starts_at_zero():
    lab = Lab(Net(nn.ReLU()))
    nn.init.zeros_(lab.net.head.weight)
    lab.fit()


@healthy(parameters.gradient_is_zero_behind_rectifier)
def test_a_bias_that_cancels_out():
    class Siamese(Lab):
        def loss(self, batch):
            return (9 - (self.net(batch.x) - self.net(-batch.x)).abs()).relu().mean()

    Siamese(lr=0.01).fit()


@twins(parameters.parameter_has_no_optimizer, subject="join", severity="error")
def test_a_layer_in_a_plain_list(faulty):
    class Listed(Net):
        def forward(self, x):
            return self.head(self.joins[0](self.body(x)))

    net = Listed()
    net.joins = [nn.Linear(8, 8)] if faulty else nn.ModuleList([nn.Linear(8, 8)])
    Lab(net).fit()


@twins(parameters.parameter_has_no_optimizer, subject="body.weight")
def test_the_model_is_rebuilt_between_two_runs_of_one_engine(faulty):
    lab = Lab()
    lab.fit(2)
    lab.net = Net()
    if not faulty:
        lab.optimizer = torch.optim.SGD(lab.net.parameters(), 0.05)
    lab.fit(2)


@healthy(parameters.parameter_has_no_optimizer)
def test_a_first_phase_that_trains_the_head_alone():
    net = Net()
    lab = Lab(net, torch.optim.SGD(net.head.parameters(), 0.05))
    lab.fit(1)
    lab.optimizer = torch.optim.SGD(net.parameters(), 0.05)
    lab.fit(2)


@healthy(parameters.gradient_is_zero_behind_rectifier)
def test_a_learnt_range_that_is_not_in_use_yet():
    class Quantiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.range = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            return x.tanh() + 0 * self.range.clamp(min=1e-6)

    Lab(Net(Quantiser())).fit()


@twins(parameters.parameter_has_no_optimizer, subject="body.weight")
def test_a_load_replaces_the_parameters_that_the_optimizer_holds(faulty):
    first = Lab()
    first.fit(1)
    second = Lab()
    second.net.load_state_dict(copy.deepcopy(first.net.state_dict()), assign=faulty)
    second.fit(1)


@faulty(parameters.parameter_gets_no_gradient, subject="body.weight")
def test_the_features_are_taken_as_data():
    Lab(Net(join=lambda features: features.data)).fit(1)


@faulty(parameters.gradient_is_zero_behind_rectifier, subject="body.weight")
def test_a_clamp_whose_bounds_lie_beside_all_values():
    Lab(Net(join=lambda features: features.clamp(2, 3)), lr=0.005).fit(1)
