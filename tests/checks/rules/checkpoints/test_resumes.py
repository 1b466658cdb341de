import sys
from types import ModuleType

import pytest
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver, PiecewiseLinear
from torch import nn
from torch.optim import lr_scheduler

from event_recorder.checks.rules.checkpoints import resumes
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, Net, batches
from tests.support import needs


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


@twins(resumes.state_is_not_restored, subject="SGD", says="rate of 0.05 where StepLR had 0.032")
def test_the_optimizer_is_forgotten(faulty, tmp_path):
    resume(tmp_path, faulty and "optimizer")


@twins(resumes.state_is_not_restored, subject="SGD")
def test_an_optimizer_without_history_still_has_a_rate(faulty, tmp_path):
    resume(tmp_path, faulty and "optimizer", lambda: job(momentum=0))


@twins(resumes.state_is_not_restored, subject="StepLR")
def test_the_scheduler_is_forgotten(faulty, tmp_path):
    resume(tmp_path, faulty and "scheduler")


@twins(resumes.state_is_not_restored, subject="PiecewiseLinear")
def test_one_of_ignites_schedulers_on_epoch_started(faulty, tmp_path):
    def make():
        lab = Lab()
        scheduler = PiecewiseLinear(lab.optimizer, "lr", [(0, 0.05), (4, 0.01)])
        lab.add_event_handler(Events.EPOCH_STARTED, scheduler)
        return lab, {"net": lab.net, "scheduler": scheduler, "lab": lab}

    resume(tmp_path, faulty and "scheduler", make)


@faulty(resumes.state_is_not_restored, subject="Adam")
def test_the_counters_are_set_by_hand():
    earlier, net = Lab(), Net()
    earlier.fit(2)
    net.load_state_dict(earlier.net.state_dict())
    lab = Lab(net, torch.optim.Adam(net.parameters()))
    lab.add_event_handler(Events.STARTED, lambda: vars(lab.state).update(epoch=2, iteration=24))
    lab.fit(4)


@healthy(resumes.model_is_not_restored, resumes.state_is_not_restored)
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


@healthy(resumes.state_is_not_restored)
def test_a_second_phase_with_a_new_optimizer():
    lab = Lab()
    lab.fit(2)
    lab.optimizer = torch.optim.Adam(lab.net.parameters())
    lab.fit(4)


@twins(resumes.state_is_not_restored, subject="Checkpoint", says="no longer knows its files")
def test_the_saver_is_forgotten(faulty, tmp_path):
    last = None
    for epochs in (2, 4):
        lab, objects = job()
        saver = Checkpoint(objects, DiskSaver(tmp_path, require_empty=False), include_self=True)
        if last:
            Checkpoint.load_objects(objects if faulty else {**objects, "checkpointer": saver}, last)  # fault
        lab.each_epoch(saver).fit(epochs)
        last = saver.last_checkpoint


@faulty(resumes.state_is_not_restored, subject="StepLR", also=["resume-restarts"])
def test_a_resume_that_restores_no_counter(tmp_path):
    def make():
        lab, objects = job()
        del objects["lab"]
        return lab, objects

    resume(tmp_path, "scheduler", make)


@twins(resumes.optimizer_is_restored_without_engine, subject="lab", iteration=1)
def test_the_optimizer_is_restored_and_the_engine_is_not(faulty):
    def make():
        net = Net()
        return Lab(net, torch.optim.Adam(net.parameters()))

    earlier, lab = make(), make()
    earlier.fit(2)
    lab.net.load_state_dict(earlier.net.state_dict())
    lab.optimizer.load_state_dict(earlier.optimizer.state_dict())
    if not faulty:
        lab.load_state_dict({**earlier.state_dict(), "max_epochs": 4})
    lab.fit(4)


@healthy(resumes.optimizer_is_restored_without_engine)
def test_weights_alone_for_fine_tuning():
    earlier, lab = Lab(), Lab()
    earlier.fit(1)
    lab.net.load_state_dict(earlier.net.state_dict())
    lab.fit(2)


@twins(resumes.restored_engine_starts_over, subject="lab", iteration=1)
def test_max_epochs_is_taken_for_the_number_to_add(faulty):
    lab = Lab()
    lab.net.load_state_dict(Net().state_dict())
    lab.load_state_dict({"epoch_length": 12, "max_epochs": 2, "iteration": 24})
    lab.fit(2 if faulty else 4)


@healthy(resumes.restored_engine_starts_over)
def test_a_trial_is_undone_before_a_fresh_run():
    lab = Lab()
    lab.fit(2)
    before_trial = lab.state_dict()
    lab.fit(3)
    lab.load_state_dict(before_trial)
    lab.fit(2)


@twins(resumes.load_overrides_the_limit, subject="lab", says="max_epochs=4")
def test_the_engine_is_loaded_when_it_has_started(faulty):
    def restore():
        lab.load_state_dict({"epoch_length": 12, "max_epochs": 2, "iteration": 0})

    lab = Lab()
    if faulty:
        lab.add_event_handler(Events.STARTED, restore)  # fault
    else:
        restore()
    lab.fit(4)


@healthy(resumes.load_overrides_the_limit)
def test_the_saved_max_epochs_is_the_only_one():
    lab = Lab()
    lab.add_event_handler(
        Events.STARTED, lambda: lab.load_state_dict({"epoch_length": 12, "max_epochs": 3, "epoch": 0})
    )
    lab.fit(None)


@twins(resumes.model_is_not_restored, subject="net", says="as if untrained")
def test_only_the_counters_are_restored_whatever_is_imported(faulty, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", ModuleType("accelerate"))
    lab = Lab()
    if not faulty:  # as a library does that fills the tensors itself
        lab.net = nn.Linear(4, 1)
        lab.net.weight.data.copy_(torch.tensor([1.0, -1, 0, 0]))
        lab.optimizer = torch.optim.SGD(lab.net.parameters(), 0.05)
    lab.load_state_dict({"epoch_length": 12, "max_epochs": 4, "epoch": 2})
    lab.fit(4, batches(seed=3))


@pytest.mark.parametrize("stream", [iter, lambda data: (batch for batch in data)], ids=["iterator", "generator"])
@twins(resumes.resume_replays_its_data, says="12 earlier steps")
def test_the_position_in_a_stream_is_not_restored(faulty, stream):
    data = batches(24)
    first = Lab()
    first.run(stream(data), max_epochs=1, epoch_length=12)
    second = Lab(first.net)
    second.load_state_dict({**first.state_dict(), "max_epochs": 2})
    second.run(stream(data if faulty else data[12:]))


@needs("pytorch-ignite", "0.5.5", "max_iters in an engine's state")
@faulty(resumes.restored_engine_starts_over, says="max_iters=24")
def test_max_iters_is_taken_for_the_number_to_add():
    lab = Lab()
    lab.load_state_dict({"epoch_length": 12, "max_iters": 24, "iteration": 24})
    lab.run(batches(), max_iters=24)


@needs("pytorch-ignite", "0.5.5", "max_iters in an engine's state")
@faulty(resumes.load_overrides_the_limit, says="max_iters=48")
def test_a_load_cuts_max_iters_short():
    lab = Lab()
    lab.add_event_handler(
        Events.STARTED, lambda: lab.load_state_dict({"epoch_length": 12, "max_iters": 12, "epoch": 0})
    )
    lab.run(batches(), max_iters=48)


@faulty(resumes.optimizer_is_restored_without_engine)
def test_the_engine_is_left_out_of_to_load(tmp_path):
    resume(tmp_path, "lab")
