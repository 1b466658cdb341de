import inspect
import tracemalloc

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import event_recorder as er
from event_recorder.introspect.torch import tensors
from event_recorder.probes.data import passes
from event_recorder.schema import TABLES

X = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) // 10


def trainer():
    weight = torch.ones((), requires_grad=True)
    return Engine(lambda engine, batch: (weight * 2).backward())


def evaluator():
    return Engine(lambda engine, batch: None)


def rows(recording, table, *columns):
    """`table` may also be a kind of comparison."""
    if table in TABLES:
        found = recording.arrow(table)
    else:
        found = recording.arrow("sample_comparisons", filters=[("kind", "==", table)])
    return [tuple(row[name] for name in columns) for row in found.to_pylist()]


def test_a_pass_is_counted():
    with er.record() as recording:
        loader, line = DataLoader(TensorDataset(X[torch.arange(40) % 30], Y), 8), inspect.currentframe().f_lineno
        trainer().run(loader, 3)
    columns = "trains", "batches", "available", "samples", "inputs", "distinct", "repeated", "equal_pairs", "location"
    assert rows(recording, "sample_passes", *columns) == [(True, 5, 5, 40, "0", 30, 20, 10, f"{__file__}:{line}")]
    columns = "path", "classes", "chance", "changes", "uniform_batches", "equal_pairs", "agreeing_pairs"
    assert rows(recording, "sample_labels", *columns) == [("1", 4, 0.25, 3, 2, 10, 0)]
    assert rows(recording, "repeat", "path", "compared", "changed") == [("0", 40, 0), ("1", 40, 0)]


FORMS = {
    "tensors": lambda x, y: (x, y),
    "numpy": lambda x, y: {"x": x.double().numpy(), "y": y.numpy()},
    "bfloat16": lambda x, y: (x.bfloat16(), y[:, None].float()),
    "text": lambda x, y: ([str(row) for row in x.tolist()], y.tolist()),
    "one-hot": lambda x, y: (x, torch.nn.functional.one_hot(y, 4)),
    "large": lambda x, y: (x[:, :, None, None].expand(-1, -1, 40, 40).to(memory_format=torch.channels_last), y),
    "single numbers": lambda x, y: (x[:, 0], y),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_samples_are_recognised_in_other_batches(form):
    def batches(order, size):
        return [form(X[some], Y[some]) for some in order.split(size)]

    with er.record() as recording:
        trainer().run(batches(torch.arange(27), 4))
        evaluator().run(batches(torch.arange(20, 40).flip(0), 7))
    assert rows(recording, "overlap", "shared") == [(7,)]
    assert rows(recording, "labels", "unseen_classes", "unseen_samples") == [(1, 10)]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_indices_are_followed_through_subsets_and_wrappers(kind):
    class Noisy(Dataset):
        def __init__(self, base):
            self.base = base

        def __len__(self):
            return len(self.base)

        def __getitem__(self, index):
            x, y = self.base[index]
            return x + torch.randn(6), y

    whole = TensorDataset(X, Y)
    first_25 = Subset(Subset(whole, range(39, -1, -1)), kind(list(range(15, 40))))
    with er.record() as recording:
        trainer().run(DataLoader(Noisy(first_25), 8, shuffle=True))
        evaluator().run(DataLoader(whole, 8, sampler=range(20, 40)))
    assert rows(recording, "overlap", "shared", "shared_indices") == [(0, 5)]


def test_a_change_in_one_value_makes_another_sample():
    with er.record() as recording:
        evaluator().run([torch.cat([torch.eye(1024), -torch.eye(1024)])])
    assert rows(recording, "sample_passes", "distinct", "exact") == [(2048, True)]


def test_shuffled_passes_are_compared_by_index():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return X[index] + (index < 10) * torch.randn(6), Y[index]

    with er.record() as recording:
        engine, dataset = evaluator(), Noisy(X)
        for _ in range(3):
            engine.run(DataLoader(dataset, 8, shuffle=True))
    assert rows(recording, "repeat", "path", "by_index", "changed") == [("0", True, 10), ("1", True, 0)]


def test_the_tables_do_not_depend_on_the_values():
    """So nothing in them can rebuild a sample, not even one that is a single number."""

    def tables(offset):
        with er.record() as recording:
            data = DataLoader(TensorDataset(X[:, 0] + offset, Y + offset), 8)
            trainer().run(data, 2)
            evaluator().run(data)
        varies = ("_id", "_pass")
        return [
            rows(recording, table.name, *(column.name for column in table.own if not column.name.endswith(varies)))
            for name, table in TABLES.items()
            if name.startswith("sample_")
        ]

    assert tables(0) == tables(7)


def test_hashing_stops_at_its_limits(monkeypatch):
    monkeypatch.setattr(passes, "MOST_SAMPLES", 20)
    with er.record() as recording:
        engine = evaluator()
        for loader in [DataLoader(TensorDataset(X), 8) for _ in range(passes.MOST_PASSES + 5)]:
            engine.run(loader)
    assert rows(recording, "sample_passes", "samples", "batches") == [(20, 3)] * passes.MOST_PASSES


def test_a_pass_goes_on_over_short_epochs():
    with er.record() as recording:
        trainer().run(DataLoader(TensorDataset(X, Y), 4), max_epochs=6, epoch_length=3)
    assert rows(recording, "sample_passes", "samples", "distinct") == [(40, 40)]


@pytest.mark.parametrize(
    "batch",
    [None, 3, "text", [], torch.ones(0, 3), torch.eye(3).to_sparse(), [{"x": np.ones(2)}] * 32, np.array(["a", "b"])],
    ids=["none", "number", "text", "empty list", "empty tensor", "sparse", "records", "strings"],
)
def test_batches_without_samples_are_left_alone(batch):
    with er.record() as recording:
        evaluator().run([batch] * 3)
    assert recording.row_count("sample_passes") == 0


def test_a_batch_can_still_be_resized():
    with er.record():
        Engine(lambda engine, batch: batch.resize_(100, 6).shape).run([X[:8].clone()])


def test_a_batch_on_a_device_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(tensors, "HOST_DEVICES", set())
    with er.record() as recording:
        evaluator().run([X, X])
    assert recording.row_count("sample_passes") == 0
    assert ("samples",) in rows(recording, "blind_spots", "what")


def test_samples_that_differ_only_in_a_timestamp_are_told_apart(recording):
    samples = torch.stack([1_700_000_000 + torch.arange(600), torch.full((600,), 7)], dim=1)
    Engine(lambda engine, batch: None).run([samples])
    assert recording.sample_passes.distinct.tolist() == [600]


def test_a_large_batch_is_hashed_without_a_copy_of_it(recording):
    batch = np.ones((30_000, 28, 28), np.float16, order="F")
    engine = Engine(lambda engine, batch: None)
    tracemalloc.start()
    try:
        engine.run([batch])
        assert tracemalloc.get_traced_memory()[1] < batch.nbytes / 4
    finally:
        tracemalloc.stop()
    assert recording.sample_passes.samples.tolist() == [30_000]
