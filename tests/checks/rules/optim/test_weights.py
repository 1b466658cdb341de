import copy

import torch
from ignite.engine import Events, create_supervised_evaluator
from torch import nn

from event_recorder.checks.rules.optim import weights
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, Net, batches
from tests.support import needs, needs_cpu_scaler


@twins(weights.optimizer_holds_only_frozen_parameters, subject="SGD", effects=["parameter-not-in-optimizer"])
def test_the_wrong_part_is_frozen(faulty):
    net = Net()
    (net.head if faulty else net.body).requires_grad_(False)
    Lab(net, torch.optim.SGD(net.head.parameters(), 0.05)).fit()


@twins(weights.steps_are_tiny, subject="SGD", severity="error", effects=["not-learning"], says="changed nothing")
def test_a_rate_of_zero(faulty):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0 if faulty else 1e-2)  # fault
    Lab(net, optimizer).fit(6)


@twins(weights.steps_are_tiny, subject="Adam", severity="warning")
def test_a_rate_near_zero_and_one_for_fine_tuning(faulty):
    net = Net()
    Lab(net, torch.optim.Adam(net.parameters(), 1e-8 if faulty else 1e-5)).fit()


@faulty(weights.steps_are_tiny, severity="note")
def test_a_few_steps_get_a_note_at_most():
    Lab(lr=0).fit(1)


@healthy(weights.steps_are_tiny)
def test_a_trial_that_ends_early_in_a_long_warm_up():
    lab = Lab()
    warm_up = torch.optim.lr_scheduler.LambdaLR(lab.optimizer, lambda step: step * 1e-8)
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: warm_up.step())
    lab.fit()


@needs("torch", "2.6", "mse_loss in bfloat16 on the CPU")
@twins(weights.updates_are_rounded_away, subject="bfloat16")
def test_weights_in_bfloat16_at_a_small_rate(faulty):
    net = Net().bfloat16()
    data = [Batch(batch.x.bfloat16(), batch.y.bfloat16()) for batch in batches()]
    Lab(net, torch.optim.Adam(net.parameters(), 2e-5 if faulty else 1e-2)).fit(data=data)


@needs_cpu_scaler
@twins(weights.gradients_are_clipped_while_scaled, subject="GradScaler")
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


def with_a_copy():
    lab = Lab()
    twin = copy.deepcopy(lab.net)
    return lab, twin, create_supervised_evaluator(twin, prepare_batch=lambda batch, **_: (batch.x, batch.y))


@twins(weights.evaluator_keeps_a_stale_copy, subject="evaluator", says="All 4 runs")
def test_a_copy_that_is_never_refreshed_and_a_moving_average(faulty):
    @torch.no_grad()
    def validate():
        for average, parameter in zip([] if faulty else twin.parameters(), lab.net.parameters(), strict=False):
            average.lerp_(parameter, 0.5)
        evaluator.run(batches(2, seed=1))

    lab, twin, evaluator = with_a_copy()
    lab.each_epoch(validate).fit()


@twins(weights.only_the_initial_weights_are_evaluated, subject="evaluator")
def test_a_final_test_of_a_copy_from_before_training(faulty):
    lab, twin, evaluator = with_a_copy()
    lab.fit()
    if not faulty:
        twin.load_state_dict(lab.net.state_dict())
    evaluator.run(batches(2, seed=1))


@healthy(weights.only_the_initial_weights_are_evaluated)
def test_the_untrained_model_as_a_baseline():
    lab, _, evaluator = with_a_copy()
    lab.fit()
    evaluator.run(batches(2, seed=1))
    lab.validate()


@healthy(weights.steps_are_tiny)
def test_an_embedding_of_which_few_rows_are_used():
    table = nn.Embedding(100_000, 4, sparse=True)
    data = [Batch(torch.tensor([1, 2]) + index % 3, torch.ones(2, 4) * index % 3) for index in range(12)]
    Lab(table, torch.optim.SparseAdam(table.parameters(), 0.05)).fit(data=data)


@twins(weights.a_new_model_is_evaluated, says="neither trained nor loaded")
def test_a_checkpoint_is_loaded_only_if_its_path_exists(faulty, tmp_path):
    lab = Lab()
    lab.each_epoch(lab.validate).fit()
    torch.save(lab.net.state_dict(), tmp_path / "net.pt")
    tester = Lab()
    nn.init.normal_(tester.net.head.weight)
    if (path := tmp_path / ("model.pt" if faulty else "net.pt")).exists():
        tester.net.load_state_dict(torch.load(path))
    tester.validate()


@healthy(weights.a_new_model_is_evaluated)
def test_an_average_made_by_hand_is_evaluated_at_the_end():
    lab, average = Lab(), Lab()

    @torch.no_grad()
    def update():
        for ours, theirs in zip(average.net.parameters(), lab.net.parameters(), strict=True):
            ours.lerp_(theirs, 0.5)

    lab.add_event_handler(Events.ITERATION_COMPLETED, update)
    lab.each_epoch(lab.validate).fit()
    average.validate()
