"""Each sample is its own index, so a batch shows what the recording should say of it."""

import gc
import itertools
import time
import weakref

import numpy as np
import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, SubsetRandomSampler

import event_recorder as er

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")


class Numbers(Dataset):
    def __init__(self, size=22, broken=None, slow=None):
        self.size, self.broken, self.slow = size, broken, slow

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.broken is not None and index == self.broken:
            raise OSError("truncated file")
        if self.slow is not None and index == self.slow:
            time.sleep(0.1)
        return torch.as_tensor(index)


def recorded(data, kind=Engine, prepare=lambda engine: None, **arguments):
    """The indices in the recording, and those that the steps were given."""
    given = []
    with er.record(inspect="1-100") as recording:
        engine = kind(lambda engine, batch: given.append(batch.reshape(-1).tolist()))
        prepare(engine)
        engine.run(data, **{"max_epochs": 2, **arguments})
    return recording.arrow("batch_indices")["indices"].to_pylist(), given


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "shuffle": True, "num_workers": 2},
        {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"batch_size": None, "shuffle": True},
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(range(22)), 5, False)},
        {"batch_size": None, "sampler": torch.arange(22).flip(0).split(5)},
        {"batch_size": 4, "sampler": SubsetRandomSampler(np.arange(5, 15))},
        {"batch_size": 4, "sampler": SubsetRandomSampler(torch.arange(5, 15))},
    ],
    ids=["shuffled", "workers", "persistent", "unbatched", "lists", "tensors", "numpy", "tensor"],
)
def test_every_batch_has_its_indices(options):
    found, given = recorded(DataLoader(Numbers(), **options))
    assert found == given


@pytest.mark.skipif(torch.__version__ < "2.6", reason="in_order is new in torch 2.6")
def test_batches_that_overtake_each_other():
    found, given = recorded(DataLoader(Numbers(slow=0), 4, num_workers=2, in_order=False), max_epochs=1)
    assert found == given


def test_persistent_workers_that_are_cut_short():
    def restart_early(engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: engine.set_data(loader))

    loader = DataLoader(Numbers(), 2, shuffle=True, num_workers=1, persistent_workers=True)
    found, given = recorded(loader, prepare=restart_early)
    assert found == given


def test_a_deterministic_engine():
    found, given = recorded(DataLoader(Numbers(), 4, shuffle=True), DeterministicEngine)
    assert found == given


def test_a_handler_that_draws_from_the_same_loader_is_not_the_engine():
    def peek(engine):
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: next(iter(loader)))

    loader = DataLoader(Numbers(), 4, shuffle=True)
    found, given = recorded(loader, prepare=peek)
    assert found == given


def endless(loader):
    while True:
        yield from loader


def one_ahead(loader):
    for batch, _ in itertools.pairwise(endless(loader)):
        yield batch


def test_a_loader_behind_a_generator():
    found, given = recorded(endless(DataLoader(Numbers(), 4, shuffle=True)), epoch_length=8)
    assert found == given


@pytest.mark.parametrize("primed", [False, True])
def test_a_wrapper_that_reads_ahead_gets_none_rather_than_wrong_ones(primed):
    batches = one_ahead(DataLoader(Numbers(), 4, shuffle=True))
    if primed:
        next(batches)
    assert recorded(batches, epoch_length=8)[0] == []


def test_data_without_indices():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(8))

    assert recorded(DataLoader(Stream(), 4))[0] == []
    assert recorded(DataLoader({"ann": 1, "bob": 2}, 2, sampler=["ann", "bob"]))[0] == []


def test_a_step_that_raises_keeps_its_indices_though_it_is_not_sampled():
    def step(engine, batch):
        if engine.state.iteration == 3:
            raise ValueError(batch.tolist())

    with er.record(every=100) as recording, pytest.raises(ValueError, match=r"\[") as caught:
        Engine(step).run(DataLoader(Numbers(), 4, shuffle=True))
    (row,) = recording.arrow("batch_indices").to_pylist()
    assert (row["reason"], row["iteration"], row["indices"]) == ("error", 3, caught.value.args[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_cannot_be_read(workers):
    with er.record() as recording, pytest.raises(OSError, match="truncated"):
        Engine(lambda engine, batch: None).run(DataLoader(Numbers(broken=9), 4, num_workers=workers))
    (row,) = recording.arrow("batch_indices").to_pylist()
    assert (row["reason"], row["indices"]) == ("fetch", [8, 9, 10, 11])


def test_a_handler_that_raises_blames_no_batch():
    engine = Engine(lambda engine, batch: None)
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: 1 / 0)
    with er.record() as recording, pytest.raises(ZeroDivisionError):
        engine.run(DataLoader(Numbers(), 4))
    assert recording.row_count("batch_indices") == 0


def test_the_data_set_and_sampler_are_asked_nothing_more():
    def calls():
        class Counted(Numbers):
            def __getattribute__(self, name):
                log.append(name)
                return super().__getattribute__(name)

        log = []
        torch.manual_seed(0)
        Engine(lambda engine, batch: log.append(batch.tolist())).run(DataLoader(Counted(), 4, shuffle=True), 3)
        return log

    with er.record():
        watched = calls()
    assert watched == calls()


def test_the_data_is_not_kept_alive():
    with er.record():
        dataset = Numbers()
        alive = weakref.ref(dataset)
        Engine(lambda engine, batch: None).run(DataLoader(dataset, 4), 2)
        del dataset
        gc.collect()
        assert alive() is None


def test_ordinary_steps_store_no_indices(recording):
    Engine(lambda engine, batch: None).run(DataLoader(Numbers(), 4, shuffle=True), 3)
    assert recording.row_count("batch_indices") == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    found, given = recorded(stateful.StatefulDataLoader(Numbers(), 2, shuffle=True, num_workers=workers))
    assert found == given


def reversing(samples):
    return torch.stack(samples[::-1])


def time_first(samples):
    return torch.stack(samples, 1)


@pytest.mark.parametrize(
    ("collate", "handler", "expected"),
    [(None, None, [5]), (reversing, None, None), (time_first, None, None), (None, torch.flipud, None)],
)
def test_the_sample_with_a_nan_is_named_only_where_its_place_is_certain(recording, collate, handler, expected):
    samples = torch.ones(8, 4)
    samples[5, 3] = torch.nan
    weight = torch.ones(4, requires_grad=True)
    engine = Engine(lambda engine, batch: (batch * weight).sum().backward())
    if handler is not None:
        engine.on(Events.ITERATION_STARTED)(lambda: setattr(engine.state, "batch", handler(engine.state.batch)))
    engine.run(DataLoader(samples, 4, collate_fn=collate))
    (row,) = recording.arrow("batch_indices").to_pylist()
    assert (row["indices"], row["nonfinite_indices"]) == ([4, 5, 6, 7], expected)
