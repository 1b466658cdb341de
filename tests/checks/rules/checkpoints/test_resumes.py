import pytest
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver, PiecewiseLinear
from torch.optim import lr_scheduler

from event_recorder.checks.rules.checkpoints import resumes
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, Net


def job(momentum=0.5):
    net = Net()
    lab = Lab(net, torch.optim.SGD(net.parameters(), 0.05, momentum))
    scheduler = lr_scheduler.StepLR(lab.optimizer, 1, 0.8)
    lab.each_epoch(lambda: scheduler.step())
    return lab, {"net": net, "optimizer": lab.optimizer, "scheduler": scheduler, "lab": lab}


def resume(folder, forget=None, make=job):
    lab, objects = make()
    lab.fit(2)
    torch.save({name: part.state_dict() for name, part in objects.items()}, folder / "last.pt")
    lab, objects = make()
    Checkpoint.load_objects({name: part for name, part in objects.items() if name != forget}, folder / "last.pt")
    lab.fit(4)


@twins(resumes.model_is_not_restored, subject="net", iteration=24, severity="error", says="last.pt has its state")
def test_the_model_is_forgotten(faulty, tmp_path):
    resume(tmp_path, faulty and "net")


@twins(resumes.optimizer_is_not_restored, subject="SGD", says="rate of 0.05 where StepLR had 0.032")
def test_the_optimizer_is_forgotten(faulty, tmp_path):
    resume(tmp_path, faulty and "optimizer")


@twins(resumes.rate_is_not_restored, subject="SGD")
def test_an_optimizer_without_history_still_has_a_rate(faulty, tmp_path):
    resume(tmp_path, faulty and "optimizer", lambda: job(momentum=0))


@twins(resumes.scheduler_is_not_restored, subject="StepLR")
def test_the_scheduler_is_forgotten(faulty, tmp_path):
    resume(tmp_path, faulty and "scheduler")


@twins(resumes.scheduler_is_not_restored, subject="PiecewiseLinear")
def test_one_of_ignites_schedulers_on_epoch_started(faulty, tmp_path):
    def make():
        lab = Lab()
        scheduler = PiecewiseLinear(lab.optimizer, "lr", [(0, 0.05), (4, 0.01)])
        lab.add_event_handler(Events.EPOCH_STARTED, scheduler)
        return lab, {"net": lab.net, "scheduler": scheduler, "lab": lab}

    resume(tmp_path, faulty and "scheduler", make)


@faulty(resumes.optimizer_is_not_restored, subject="Adam")
def test_the_counters_are_set_by_hand():
    earlier, net = Lab(), Net()
    earlier.fit(2)
    net.load_state_dict(earlier.net.state_dict())
    lab = Lab(net, torch.optim.Adam(net.parameters()))
    lab.add_event_handler(Events.STARTED, lambda: vars(lab.state).update(epoch=2, iteration=24))
    lab.fit(4)


@healthy(resumes.model_is_not_restored, resumes.scheduler_is_not_restored)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_state_is_restored_by_other_means(tmp_path):
    earlier = Lab(Net(join=torch.tanh))
    earlier.fit(2)
    torch.save(earlier.net, tmp_path / "whole.pt")
    lab = Lab(torch.load(tmp_path / "whole.pt", weights_only=False))
    scheduler = lr_scheduler.StepLR(lab.optimizer, 1, 0.8)
    for _ in range(2):
        scheduler.step()
    lab.load_state_dict(earlier.state_dict())
    lab.each_epoch(lambda: scheduler.step()).fit(4)


@healthy(resumes.optimizer_is_not_restored)
def test_a_second_phase_with_a_new_optimizer():
    lab = Lab()
    lab.fit(2)
    lab.optimizer = torch.optim.Adam(lab.net.parameters())
    lab.fit(4)


@twins(resumes.saved_part_is_not_loaded, subject="Checkpoint", says="no longer knows its files")
def test_the_saver_is_forgotten(faulty, tmp_path):
    last = None
    for epochs in (2, 4):
        lab, objects = job()
        saver = Checkpoint(objects, DiskSaver(tmp_path, require_empty=False), include_self=True)
        if last:
            Checkpoint.load_objects(objects if faulty else {**objects, "checkpointer": saver}, last)  # fault
        lab.each_epoch(saver).fit(epochs)
        last = saver.last_checkpoint


@twins(resumes.checkpoint_omits_state, severity="note", says="not the state of StepLR")
def test_the_first_launch_saves_too_little(faulty, tmp_path):
    lab, objects = job()
    if faulty:
        del objects["scheduler"]
    lab.each_epoch(Checkpoint(objects, tmp_path)).fit(2)  # fault


@faulty(resumes.scheduler_is_not_restored, subject="StepLR", also=["resume-restarts"])
def test_a_resume_that_restores_no_counter(tmp_path):
    def make():
        lab, objects = job()
        del objects["lab"]
        return lab, objects

    resume(tmp_path, "scheduler", make)


@twins(resumes.only_the_model_is_loaded, severity="note", subject="SGD")
def test_fine_tuning_from_a_whole_checkpoint(faulty, tmp_path):
    lab, objects = job()
    lab.fit(1)
    torch.save({name: objects[name].state_dict() for name in (objects if faulty else ["net"])}, tmp_path / "last.pt")
    lab, _ = job()
    lab.net.load_state_dict(torch.load(tmp_path / "last.pt")["net"])  # fault
    lab.fit(1)
