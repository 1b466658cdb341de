"""Lengths that can be told without running the user's code."""

import math

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from event_recorder.introspect.python.lengths import UNKNOWN, length_of

TEN = TensorDataset(torch.zeros(10))


class Windows(IterableDataset):
    def __init__(self, tokens, width):
        self.tokens, self.width = tokens, width

    def __iter__(self):
        return iter(range(len(self)))

    def __len__(self):
        return math.ceil((self.tokens.shape[0] - 1) / self.width)


@pytest.mark.parametrize(
    "data",
    [
        range(7),
        np.zeros((3, 2)),
        Subset(TEN, [1, 2]),
        ConcatDataset([TEN, TEN]),
        DataLoader(TEN, 4),
        DataLoader(TEN, 4, shuffle=True, drop_last=True),
        DataLoader(TEN, batch_size=None),
        DataLoader(Windows(torch.zeros(100), 8), 3),
    ],
    ids=lambda data: type(data).__name__,
)
def test_a_length_that_is_plain_arithmetic_is_worked_out(data):
    assert length_of(data) == len(data)


def test_any_other_is_unknown():
    class Counted:
        def __len__(self):
            return pytest.fail("the user's code ran")

    assert [length_of(data) for data in (Counted(), DataLoader(Counted()), iter([1]))] == [UNKNOWN] * 3
