import itertools

import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader

from event_recorder.checks.rules.data import batches as rules
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:ignite")


@twins(rules.data_is_empty_when_restarted, subject="validator")
def test_the_validation_data_is_a_map(faulty):
    lab, data = Lab(), map(lambda batch: batch, batches(3, seed=1))  # noqa: C417
    lab.validator = validator = Engine(lab.predict)
    source = data if faulty else list(data)
    lab.each_epoch(lambda: validator.run(source, epoch_length=3)).fit()


@twins(rules.epochs_keep_the_old_length, subject="lab", iteration=25)
def test_a_second_phase_with_less_data(faulty):
    def switch():
        lab.set_data(batches(5, seed=2))
        lab.state.epoch_length = 12 if faulty else 5

    lab = Lab()
    lab.add_event_handler(Events.EPOCH_COMPLETED(once=2), switch)
    lab.fit()


@twins(rules.epochs_keep_the_old_length, subject="lab", iteration=25)
def test_a_pool_that_grows_in_place(faulty):
    def acquire():
        pool.extend(batches(seed=2))
        lab.state.epoch_length = 12 if faulty else 24

    lab, pool = Lab(), batches()
    lab.add_event_handler(Events.EPOCH_COMPLETED(once=2), acquire)
    lab.fit(data=DataLoader(pool, batch_size=None, shuffle=True, collate_fn=lambda batch: batch))


@twins(rules.epochs_are_identical, subject="RandomSampler", iteration=13)
def test_the_seed_is_set_again_in_every_epoch(faulty):
    lab = Lab()
    lab.add_event_handler(Events.EPOCH_STARTED, lambda: torch.manual_seed(0 if faulty else lab.state.epoch))
    lab.fit(data=DataLoader(batches(), batch_size=None, shuffle=True, collate_fn=lambda batch: batch))


@healthy(rules.data_is_empty_when_restarted)
def test_a_stream_cut_into_epochs():
    Lab().run(iter(batches(40)), max_epochs=4, epoch_length=10)


@twins(rules.batch_equals_the_one_before, subject="lab", iteration=2, says="only 12 are different")
def test_two_workers_each_read_the_whole_stream(faulty):
    data = batches(24)
    Lab().fit(2, [batch for batch in data[:12] for _ in range(2)] if faulty else data)


@healthy(rules.batch_equals_the_one_before)
def test_full_batch_training():
    Lab().fit(20, batches(1))


@twins(rules.epochs_are_identical, subject="lab", iteration=5, says="of the 12 that there are")
def test_short_epochs_that_start_the_data_again(faulty):
    lab, data = Lab(), batches()
    if faulty:
        lab.add_event_handler(Events.EPOCH_STARTED, lambda: lab.set_data(data))
    lab.run(data, max_epochs=4, epoch_length=4)


class Claiming:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(batches(10))


@twins(rules.data_is_shorter_than_its_len, subject="lab", iteration=11, says="only 10 batches")
def test_a_loader_claims_more_batches_than_it_yields(faulty):
    Lab().fit(3, Claiming(12 if faulty else 10))


@healthy(rules.data_is_shorter_than_its_len)
def test_an_epoch_that_is_meant_to_be_longer_than_the_data():
    Lab().run(Claiming(10), max_epochs=2, epoch_length=15)


@faulty(rules.data_is_empty_when_restarted, says="After 12 iterations")
def test_the_training_data_is_a_generator():
    Lab().run((batch for batch in batches()), max_epochs=2, epoch_length=12)


@faulty(rules.data_is_shorter_than_its_len, says="only 10 batches")
def test_a_sampler_skips_some_of_what_it_counts():
    class Skipping(torch.utils.data.SequentialSampler):
        def __iter__(self):
            return iter(range(10))

    data = batches()
    Lab().fit(2, DataLoader(data, batch_size=None, sampler=Skipping(data), collate_fn=lambda batch: batch))


@faulty(rules.batch_equals_the_one_before, every="auto:256")
def test_a_fresh_iterator_for_every_step():
    data = batches()
    Lab().run((next(iter(data)) for _ in itertools.count()), epoch_length=140)


@twins(rules.epochs_are_identical, subject="RandomSampler", every="auto:256")
def test_long_epochs_of_which_few_batches_are_recorded(faulty):
    lab = Lab()
    lab.add_event_handler(Events.EPOCH_STARTED, lambda: torch.manual_seed(0 if faulty else lab.state.epoch))
    lab.fit(2, DataLoader(batches(110), batch_size=None, shuffle=True, collate_fn=lambda batch: batch))
