from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from torch import nn

from tests.support import idle, network, rows, validated_training


@dataclass
class Sample:
    image: torch.Tensor
    caption: str


def test_every_leaf_of_a_nested_batch(recording):
    stream = iter(range(3))
    pair = namedtuple("pair", "left right")(np.arange(4, dtype=np.uint16)[::-1], 2.5)
    batch = {"sample": Sample(torch.tensor([[1.0, 3.0]]), "private"), "pair": pair, "rest": [None, stream, True]}
    Engine(idle).run([batch])
    found = [
        (path, list(shape), *rest)
        for path, shape, *rest in rows(recording.tensors, "path", "shape", "dtype", "min", "max", "mean")
    ]
    assert found == [
        ("sample.image", [1, 2], "float32", 1, 3, 2),
        ("sample.caption", [7], "str", None, None, None),
        ("pair.left", [4], "uint16", 0, 3, 1.5),
        ("pair.right", [], "float", 2.5, 2.5, 2.5),
        ("rest.1", [], "range_iterator", None, None, None),
        ("rest.2", [], "bool", 1, 1, 1),
    ]
    assert next(stream) == 0


def test_strings_of_a_batch_are_stored_nowhere(recording):
    Engine(lambda engine, batch: batch).run([{"text": ["a private sentence"]}])
    assert len(recording.state_changes)
    assert not any(b"private" in path.read_bytes() for path in recording.path.rglob("*") if path.is_file())


def test_hostile_batches_are_bounded(recording):
    class Hostile:
        def __repr__(self):
            raise RuntimeError

        __len__ = __eq__ = __bool__ = __getattr__ = __repr__

    cycle, deep = [1], 1
    cycle.append(cycle)
    for _ in range(2000):
        deep = [deep]
    odd = [
        torch.empty(2, device="meta"),
        torch.empty(0),
        torch.eye(2).to_sparse(),
        10**400,
        np.array(["a"]),
        float("nan"),
    ]
    Engine(lambda engine, batch: batch).run([cycle, deep, [object()] * 100_000, Hostile(), odd])
    assert recording.tensors.query("source == 'batch'").groupby("iteration").size().tolist() == [1, 1, 64, 1, 6]


def described(recording):
    found = rows(recording.tensors, "path", "shape", "dtype", "min", "max", "mean")
    return [(path, list(shape), *rest) for path, shape, *rest in found]


Move = namedtuple("Move", "state action reward after")


@pytest.mark.parametrize("on_device", [False, True])
def test_many_like_records_are_summarised_by_field(recording, monkeypatch, on_device):
    if on_device:
        monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    moves = [Move(np.full(2, n, "f4"), np.int64(n), n / 2, torch.ones(3) if n % 4 else None) for n in range(100)]
    Engine(idle).run([moves])
    assert described(recording) == [
        ("*.state", [100, 2], "float32", 0, 99, pytest.approx(49.5)),
        ("*.action", [100], "int64", 0, 99, pytest.approx(49.5)),
        ("*.reward", [100], "float", 0, 49.5, pytest.approx(24.75)),
        ("*.after", [75, 3], "float32", 1, 1, 1),
    ]


def test_fields_may_be_nested_ragged_or_text(recording):
    records = [
        {"sample": Sample(torch.full((n, 4), 2.0), "x" * n), "tokens": [7] * (n + 2), "pair": (np.ones(1), "a")}
        for n in range(10)
    ]
    Engine(idle).run([{"records": records, "sentences": [[1, 3] * n for n in range(1, 10)]}])
    assert described(recording) == [
        ("records.*.sample.image", [10, -1, 4], "float32", 2, 2, 2),
        ("records.*.sample.caption", [10, -1], "str", None, None, None),
        ("records.*.tokens", [10, -1], "list", 7, 7, 7),
        ("records.*.pair.0", [10, 1], "float64", 1, 1, 1),
        ("records.*.pair.1", [10, -1], "str", None, None, None),
        ("sentences.*", [9, -1], "list", 1, 3, 2),
    ]


@pytest.mark.parametrize(
    "batch", [[{"x": torch.ones(2)}] * 8, [{"x": 1}] * 8 + [{"y": 1}], [{"x": 1}] * 8 + [[1]], [torch.ones(2)] * 9]
)
def test_few_or_unlike_records_keep_a_path_each(recording, batch):
    Engine(idle).run([batch])
    assert [path.partition(".")[0] for path in recording.tensors.path] == [str(n) for n in range(len(batch))]


def test_a_field_shows_a_nan_and_a_change_of_order_in_any_record(recording):
    records = [{"x": np.full(2, float(n))} for n in range(200)]
    Engine(idle).run([records, records[::-1], [*records, {"x": np.array([1, np.nan])}]])
    assert rows(recording.tensors, "nonfinite") == [0, 0, 1]
    assert recording.tensors.fingerprint[0] != recording.tensors.fingerprint[1]


def test_the_fingerprint_tells_order_apart(recording):
    x = torch.arange(12.0).reshape(4, 3)
    Engine(idle).run([x, x.clone(), x.flip(0)])
    a, b, c = recording.tensors.fingerprint
    assert a == b != c


def test_a_summarised_batch_can_still_be_resized(recording):
    Engine(lambda engine, batch: batch.resize_(batch.numel() * 2).numel()).run([torch.zeros(5), torch.zeros(50_000)])
    assert rows(recording.tensors.query("source == 'output'"), "mean") == [10, 100_000]


@pytest.mark.parametrize(("keep", "alive"), [(True, [0, 1, 2]), (False, [0, 0, 0])])
def test_outputs_graphs_are_counted_while_they_live(recording, keep, alive):
    model, kept = network(), []

    def step(engine, batch):
        loss = model(torch.ones(6)).sum()
        kept.append(loss + 0 if keep else None)
        return loss

    Engine(step).run(epoch_length=3)
    assert rows(recording.tensors, "has_graph", "live_graphs") == [(True, count) for count in alive]


def test_metrics_memory_and_modes(recording):
    validated_training(epochs=2)
    assert rows(recording.metrics, "engine", "name", "root_epoch") == [
        ("evaluator", "accuracy", 1),
        ("evaluator", "accuracy", 2),
    ]
    assert (recording.memory.peak_rss_bytes > 50e6).all()
    assert rows(recording.modes, "engine", "training") == [("trainer", True), ("evaluator", False)] * 2


def test_a_step_that_switches_modes_and_back_is_seen_to_have_acted_or_not(recording):
    model = network(nn.Dropout(0.5))
    for mode in (True, False):
        Engine(lambda engine, batch, mode=mode: (model.train(mode)(torch.ones(6)), model.train(not mode))).run([0])
    assert rows(recording.modes, "training", "acted") == [(False, True), (True, False)]


def test_a_list_of_numbers_is_one_leaf_but_a_steps_losses_are_not(recording):
    Engine(lambda engine, batch: [0.5, 0.25, 0.125]).run([{"ids": [101, 7, 102], "scores": (0.5, 1.5)}])
    found = [(path, list(shape), mean) for path, shape, mean in rows(recording.tensors, "path", "shape", "mean")]
    assert found == [("ids", [3], 70), ("scores", [2], 1), ("0", [], 0.5), ("1", [], 0.25), ("2", [], 0.125)]


def test_the_rows_of_one_call_share_its_first_seq(recording):
    Engine(lambda engine, batch: batch).run([(torch.ones(2), torch.ones(3))] * 2)
    seqs = rows(recording.tensors, "seq")
    assert rows(recording.tensors, "call_seq") == [seq for seq in seqs[::2] for _ in range(2)]


def test_file_names_do_not_crowd_out_the_tensors(recording):
    Engine(idle).run([{"file": [f"{number}.png" for number in range(100)], "image": torch.ones(100, 3)}])
    assert rows(recording.tensors, "path") == ["file", "image"]


def test_an_object_whose_fields_are_pairs(recording):
    class Batch:
        def __init__(self):
            self.source = torch.ones(4, 7), torch.full((4,), 7)

    Engine(idle).run([Batch()])
    assert rows(recording.tensors, "path", "mean") == [("source.0", 1), ("source.1", 7)]
