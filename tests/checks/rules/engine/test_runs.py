import torch
from ignite.engine import Events

from event_recorder.checks.rules.engine import runs
from tests.checks.cases import healthy, twins
from tests.checks.lab import Lab, Net, batches


@twins(runs.optimizer_is_restored_without_engine, subject="lab", iteration=1)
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


@healthy(runs.optimizer_is_restored_without_engine)
def test_weights_alone_for_fine_tuning():
    earlier, lab = Lab(), Lab()
    earlier.fit(1)
    lab.net.load_state_dict(earlier.net.state_dict())
    lab.fit(2)


@twins(runs.restored_engine_starts_over, subject="lab", iteration=1)
def test_max_epochs_is_taken_for_the_number_to_add(faulty):
    lab = Lab()
    lab.net.load_state_dict(Net().state_dict())
    lab.load_state_dict({"epoch_length": 12, "max_epochs": 2, "iteration": 24})
    lab.fit(2 if faulty else 4)


@healthy(runs.restored_engine_starts_over)
def test_a_trial_is_undone_before_a_fresh_run():
    lab = Lab()
    lab.fit(2)
    before_trial = lab.state_dict()
    lab.fit(3)
    lab.load_state_dict(before_trial)
    lab.fit(2)


@twins(runs.load_overrides_max_epochs, subject="lab", says="max_epochs=4")
def test_the_engine_is_loaded_when_it_has_started(faulty):
    def restore():
        lab.load_state_dict({"epoch_length": 12, "max_epochs": 2, "iteration": 0})

    lab = Lab()
    if faulty:
        lab.add_event_handler(Events.STARTED, restore)  # fault
    else:
        restore()
    lab.fit(4)


@healthy(runs.load_overrides_max_epochs)
def test_the_saved_max_epochs_is_the_only_one():
    lab = Lab()
    lab.add_event_handler(
        Events.STARTED, lambda: lab.load_state_dict({"epoch_length": 12, "max_epochs": 3, "epoch": 0})
    )
    lab.fit(None)


class Claiming:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(batches(10))


@twins(runs.data_is_shorter_than_its_len, subject="lab", iteration=11, says="only 10 batches")
def test_a_loader_claims_more_batches_than_it_yields(faulty):
    Lab().fit(3, Claiming(12 if faulty else 10))


@healthy(runs.data_is_shorter_than_its_len)
def test_an_epoch_that_is_meant_to_be_longer_than_the_data():
    Lab().run(Claiming(10), max_epochs=2, epoch_length=15)
