import copy

import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn

from event_recorder.checks.rules.optim import learning
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, Net, batches
from tests.support import needs


def labelled(count=80, *, related=True):
    inputs = torch.randn(count, 32, 6, generator=torch.Generator().manual_seed(0))
    labels = inputs[..., :4].argmax(-1)
    return list(zip(inputs, labels if related else labels.roll(1, 0), strict=True))


def classifier(optimizer=torch.optim.Adam, lr=0.01, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
    return create_supervised_trainer(model, optimizer(model.parameters(), lr), nn.CrossEntropyLoss(), **options)


def unrelated(count=80):
    data = batches(count)
    return [Batch(batch.x, other.y) for batch, other in zip(data, data[1:] + data[:1], strict=True)]


@twins(learning.loss_does_not_fall, severity="warning", says="Ruled out: ")
def test_labels_that_are_shifted_against_their_inputs(faulty):
    classifier().run(labelled(related=not faulty))


@faulty(learning.loss_does_not_fall, severity="warning")
def test_the_step_need_not_return_its_loss():
    classifier(output_transform=lambda x, y, y_pred, loss: {"loss": 1.0, "targets": y}).run(labelled(related=False))


@twins(learning.loss_does_not_fall, severity="warning")
def test_a_loss_written_by_hand(faulty):
    class Trainer(Lab):
        def loss(self, batch):
            return (self.net(batch.x) - batch.y).square().mean()

    Trainer(lr=0.01).fit(1, unrelated() if faulty else batches(80))


@faulty(learning.loss_does_not_fall, severity="note")
def test_a_few_steps_on_toy_data_get_a_note_at_most():
    classifier().run(labelled(40, related=False))


@healthy(learning.loss_does_not_fall)
def test_a_model_that_starts_converged():
    net = nn.Linear(4, 1)
    with torch.no_grad():
        net.weight.copy_(torch.tensor([1.0, -1, 0, 0]))
        net.bias.zero_()
    Lab(net, lr=0.01).fit(1, [Batch(batch.x, batch.y + 0.3 * torch.randn(16, 1)) for batch in batches(80)])


@healthy(learning.loss_does_not_fall, learning.large_steps_set_the_model_back)
def test_the_losses_of_a_gan():
    class Gan(Lab):
        def iterate(self, engine, batch):
            fake = self.net(batch.x)
            critic_optimizer.zero_grad()
            (softplus(critic(fake.detach())) + softplus(-critic(batch.y))).mean().backward()
            critic_optimizer.step()
            self.update(loss := softplus(-critic(fake)).mean())
            return loss.item()

    critic, softplus = nn.Linear(1, 1), nn.functional.softplus
    critic_optimizer = torch.optim.Adam(critic.parameters(), 0.05)
    Gan().fit(1, batches(80))


@healthy(learning.loss_does_not_fall, learning.large_steps_set_the_model_back)
def test_a_value_function_whose_targets_grow():
    class Bootstrapping(Lab):
        def loss(self, batch):
            if self.state.iteration % 5 == 1:
                self.target = copy.deepcopy(self.net).requires_grad_(False)
            return nn.functional.mse_loss(self.net(batch.x), 1 + batch.y / 4 + self.target(batch.x.roll(1, 0)))

    Bootstrapping().run(iter(batches(80)), epoch_length=80)


@healthy(learning.loss_runs_away_below_zero)
def test_a_policy_gradient_with_growing_returns():
    def step(engine, _):
        optimizer.zero_grad()
        (-policy(torch.randn(2)).softmax(0)[0] * engine.state.iteration).backward()
        optimizer.step()

    policy = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    Engine(step).run(range(80))


@twins(learning.loss_runs_away_below_zero, severity="warning")
def test_an_error_that_is_maximised(faulty):
    class Trainer(Lab):
        def loss(self, batch):
            return super().loss(batch) * (-1 if faulty else 1)

    net = Net()
    Trainer(net, torch.optim.Adam(net.parameters(), 0.02)).fit(6)


@twins(learning.large_steps_set_the_model_back, subject="Adam", says="rate of 10")
def test_a_rate_meant_for_another_optimizer(faulty):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters(), 10 if faulty else 0.1)  # fault
    Lab(net, optimizer).fit()


@twins(learning.large_steps_set_the_model_back, subject="Adam")
def test_huge_first_steps_from_which_the_model_never_recovers(faulty):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), 2 if faulty else 0.02)  # fault
    create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss()).run(labelled())


@twins(learning.steps_are_tiny, subject="SGD", effects=["not-learning"])
def test_a_rate_meant_for_adam_on_a_large_model(faulty):
    classifier(torch.optim.SGD, 3e-5 if faulty else 0.3).run(labelled())


@healthy(learning.loss_does_not_fall, learning.steps_are_tiny)
def test_a_trial_at_a_small_rate_before_the_real_run():
    lab = Lab(lr=1e-5)
    lab.fit(6)
    lab.optimizer.param_groups[0]["lr"] = 0.02
    lab.fit(6)


@healthy(learning.loss_does_not_fall)
def test_slow_but_steady_learning_near_chance():
    classifier(torch.optim.SGD, 5e-3).run(labelled(16), 5)


@faulty(learning.loss_does_not_fall, says="ignores its input gets about")
def test_a_model_that_finds_only_the_mean_of_its_targets():
    Lab(lr=0.02).fit(1, [Batch(batch.x, batch.y + 5) for batch in unrelated(160)])


@twins(learning.large_steps_set_the_model_back, subject="SGD")
def test_a_rate_that_only_its_decay_makes_usable(faulty):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 15 if faulty else 0.5)  # fault
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 120, 0.2)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    trainer.run(labelled(240))


@twins(learning.optimizer_holds_only_frozen_parameters, subject="SGD", effects=["parameter-not-in-optimizer"])
def test_the_wrong_part_is_frozen(faulty):
    net = Net()
    (net.head if faulty else net.body).requires_grad_(False)
    Lab(net, torch.optim.SGD(net.head.parameters(), 0.05)).fit()


@twins(learning.steps_are_tiny, subject="SGD", severity="error", effects=["not-learning"], says="by at most 0 of")
def test_a_rate_of_zero(faulty):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0 if faulty else 1e-2)  # fault
    Lab(net, optimizer).fit(6)


@twins(learning.steps_are_tiny, subject="Adam", severity="warning")
def test_a_rate_near_zero_and_one_for_fine_tuning(faulty):
    net = Net()
    Lab(net).fit()
    Lab(net, torch.optim.Adam(net.parameters(), 1e-8 if faulty else 1e-5)).fit()


@healthy(learning.steps_are_tiny)
def test_a_few_steps_at_no_rate():
    Lab(lr=0).fit(1)


@healthy(learning.steps_are_tiny)
def test_a_trial_that_ends_early_in_a_long_warm_up():
    lab = Lab()
    warm_up = torch.optim.lr_scheduler.LambdaLR(lab.optimizer, lambda step: step * 1e-8)
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: warm_up.step())
    lab.fit()


@needs("torch", "2.6", "mse_loss in bfloat16 on the CPU")
@twins(learning.updates_are_rounded_away, subject="bfloat16")
def test_weights_in_bfloat16_at_a_small_rate(faulty):
    net = Net().bfloat16()
    data = [Batch(batch.x.bfloat16(), batch.y.bfloat16()) for batch in batches()]
    Lab(net, torch.optim.Adam(net.parameters(), 2e-5 if faulty else 1e-2)).fit(data=data)


@healthy(learning.steps_are_tiny)
def test_an_embedding_of_which_few_rows_are_used():
    table = nn.Embedding(100_000, 4, sparse=True)
    data = [Batch(torch.tensor([1, 2]) + index % 3, torch.ones(2, 4) * index % 3) for index in range(12)]
    Lab(table, torch.optim.SparseAdam(table.parameters(), 0.05)).fit(data=data)


@faulty(learning.loss_runs_away_below_zero)
def test_a_likelihood_is_minimised_by_hand():
    model = nn.Linear(6, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    create_supervised_trainer(model, optimizer, lambda z, y: z.log_softmax(1).gather(1, y[:, None]).mean()).run(
        labelled()
    )


@needs("torch", "2.6", "mse_loss in float16 on the CPU")
@faulty(learning.updates_are_rounded_away, subject="float16", also=["weights-not-moving"])
def test_a_model_in_half_precision_under_sgd():
    Lab(Net().half(), lr=2e-5).fit(2, [Batch(batch.x.half(), batch.y.half()) for batch in batches()])


@faulty(learning.optimizer_holds_only_frozen_parameters)
def test_everything_is_frozen_and_the_head_replaced_afterwards():
    lab = Lab()
    for parameter in lab.net.parameters():
        parameter.requires_grad = False
    lab.net.head = nn.Linear(8, 1)
    lab.fit(1)
