import pytest
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, CosineAnnealingScheduler, PiecewiseLinear, create_lr_scheduler_with_warmup
from torch.optim import lr_scheduler

import event_recorder as er
from event_recorder.checks.rules.optim import schedules
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


@twins(schedules.epoch_schedule_runs_per_iteration, subject="StepLR")
def test_an_epoch_schedule_stepped_inside_the_step(faulty):
    lab = Lab()
    scheduler = lr_scheduler.StepLR(lab.optimizer, 2, 0.1)
    lab.add_event_handler(Events.ITERATION_COMPLETED if faulty else Events.EPOCH_COMPLETED, lambda: scheduler.step())
    lab.fit(6)


@twins(schedules.iteration_schedule_runs_per_epoch, subject="CosineAnnealingScheduler")
def test_an_iteration_schedule_attached_to_epochs(faulty):
    lab = Lab()
    scheduler = CosineAnnealingScheduler(lab.optimizer, "lr", 0.05, 0.001, cycle_size=48)
    lab.add_event_handler(Events.EPOCH_STARTED if faulty else Events.ITERATION_STARTED, scheduler)
    lab.fit()


@twins(schedules.scheduled_rate_is_not_used, subject="MultiStepLR")
def test_the_optimizer_is_rebuilt_after_the_scheduler(faulty):
    lab = Lab()
    scheduler = lr_scheduler.MultiStepLR(lab.optimizer, [1, 2])
    if faulty:
        lab.optimizer = torch.optim.Adam(lab.net.parameters())
    lab.each_epoch(lambda: scheduler.step()).fit()


@twins(schedules.scheduled_rate_is_not_used, subject="StepLR", iteration=12)
def test_a_warm_up_that_never_lets_go(faulty):
    def warm_up(engine):
        if faulty or engine.state.iteration <= 5:
            lab.optimizer.param_groups[0]["lr"] = 0.01 * min(engine.state.iteration, 5)

    lab = Lab()
    scheduler = lr_scheduler.StepLR(lab.optimizer, 1)
    lab.add_event_handler(Events.ITERATION_STARTED, warm_up)
    lab.each_epoch(lambda: scheduler.step()).fit()


@healthy(schedules.epoch_schedule_runs_per_iteration)
def test_one_cycle():
    lab = Lab()
    scheduler = lr_scheduler.OneCycleLR(lab.optimizer, 0.05, total_steps=48)
    lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    lab.fit()


@healthy(schedules.epoch_schedule_runs_per_iteration)
def test_warm_up_from_zero():
    lab = Lab()
    decay = lr_scheduler.ExponentialLR(lab.optimizer, 0.97)
    lab.add_event_handler(Events.ITERATION_STARTED, create_lr_scheduler_with_warmup(decay, 0.0, 10, 0.05))
    lab.fit()


@healthy(schedules.scheduler_is_never_stepped)
def test_no_plateau_yet():
    lab = Lab()
    scheduler = lr_scheduler.ReduceLROnPlateau(lab.optimizer)
    lab.each_epoch(lab.validate, lambda: scheduler.step(lab.validator.state.metrics["mae"])).fit()


@twins(schedules.iteration_schedule_runs_per_epoch, subject="StepLR", says="planned for 20 calls")
def test_a_step_size_in_iterations_stepped_each_epoch(faulty):
    lab = Lab()
    scheduler = lr_scheduler.StepLR(lab.optimizer, 20, 0.5)
    event = Events.EPOCH_COMPLETED if faulty else Events.ITERATION_COMPLETED
    lab.add_event_handler(event, lambda: scheduler.step())  # fault
    lab.fit(5)


@healthy(schedules.iteration_schedule_runs_per_epoch)
def test_a_short_trial_of_a_long_schedule():
    lab = Lab()
    scheduler = lr_scheduler.StepLR(lab.optimizer, 30)
    lab.each_epoch(lambda: scheduler.step()).fit(3)


@twins(schedules.warm_up_starts_late, iteration=1, says="took 12 steps at the full rate")
def test_a_warm_up_attached_to_the_end_of_the_epoch(faulty):
    lab = Lab()
    schedule = create_lr_scheduler_with_warmup(lr_scheduler.ExponentialLR(lab.optimizer, 0.9), 0.005, 3)
    lab.add_event_handler(Events.EPOCH_COMPLETED if faulty else Events.EPOCH_STARTED, schedule)  # fault
    lab.fit(5)


@twins(schedules.epoch_schedule_runs_per_iteration, subject="MultiStepLR")
def test_milestones_in_epochs_passed_in_iterations(faulty):
    lab = Lab()
    scheduler = lr_scheduler.MultiStepLR(lab.optimizer, [5, 40, 50, 60])
    lab.add_event_handler(Events.ITERATION_COMPLETED if faulty else Events.EPOCH_COMPLETED, lambda: scheduler.step())
    lab.fit(6)


@twins(schedules.epoch_schedule_runs_per_iteration, subject="CosineAnnealingLR", says="fit 4 epochs")
def test_a_cosine_over_the_epochs_stepped_every_iteration(faulty):
    lab = Lab()
    scheduler = lr_scheduler.CosineAnnealingLR(lab.optimizer, T_max=4)
    lab.add_event_handler(Events.ITERATION_COMPLETED if faulty else Events.EPOCH_COMPLETED, lambda: scheduler.step())
    lab.fit(4)


@twins(schedules.scheduler_is_never_stepped, subject="StepLR")
def test_a_scheduler_that_is_made_and_forgotten(faulty):
    lab = Lab()
    scheduler = lr_scheduler.StepLR(lab.optimizer, 1, 0.9)  # fault
    lab.each_epoch(lambda: faulty or scheduler.step()).fit()


@healthy(schedules.epoch_schedule_runs_per_iteration)
def test_a_resume_into_the_last_epoch_sees_only_the_end_of_the_decay():
    def job():
        lab = Lab(lr=0.02)
        scheduler = torch.optim.lr_scheduler.LambdaLR(lab.optimizer, lambda step: 1 - step / 60)
        lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
        return lab, {"trainer": lab, "model": lab.net, "optimizer": lab.optimizer, "scheduler": scheduler}

    lab, objects = job()
    lab.fit(4)
    saved = {name: each.state_dict() for name, each in objects.items()}
    with er.record() as second_launch:
        lab, objects = job()
        Checkpoint.load_objects(objects, saved)
        lab.fit(5)
    return second_launch


@faulty(schedules.warm_up_starts_late, says="took 3 steps")
def test_a_piecewise_warm_up_behind_a_filter():
    lab = Lab()
    lab.add_event_handler(
        Events.ITERATION_STARTED(every=4), PiecewiseLinear(lab.optimizer, "lr", [(0, 0.001), (4, 0.05)])
    )
    lab.fit(2)


@faulty(schedules.scheduler_is_never_stepped, severity="error")
def test_a_warm_up_that_stays_at_zero():
    lab = Lab()
    lab.scheduler = lr_scheduler.LambdaLR(lab.optimizer, lambda step: min(step / 10, 1))
    lab.fit(1)
