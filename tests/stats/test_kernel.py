"""What only the compiled kernel can get wrong. test_summary.py checks its numbers."""

import runpy
import sys

import numpy as np
import pytest
import torch

from event_recorder.stats import host, kernel
from event_recorder.stats.columns import MAX, MEAN, MIN
from event_recorder.stats.summary import summarise

pytestmark = pytest.mark.usefixtures("compiled")


def test_common_kinds_never_reach_numpy(monkeypatch):
    monkeypatch.delattr(host, "statistics")
    dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8, torch.int32, torch.int64)
    tensors = [torch.ones(3, 1000, dtype=dtype) for dtype in dtypes]
    others = [tensors[0].T, torch.nn.Parameter(tensors[0]), np.ones((2, 3))[:, ::-1], np.ones(5, bool)]
    others += [1, 1.0, np.int8(1), [True, np.float32(1), tensors[0]], [[1], (), [1, 1]]]
    assert (summarise(tensors + others).result()[:, MEAN] == 1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_converted_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    np.testing.assert_array_equal(summarise(values.split(1)).result()[:, MAX], values.double().numpy())


def test_every_length_is_read_to_its_end_and_no_further():
    padded = torch.arange(1100.0)
    found = summarise([padded[1:end] for end in range(2, 1100)] + [padded[:end].clone() for end in range(2, 1100)])
    assert found.result()[:, MAX].tolist() == [*range(1, 1099)] * 2
    assert found.result()[:, MIN].tolist() == [1] * 1098 + [0] * 1098


def test_more_axes_than_it_has_room_for():
    assert summarise([torch.ones([1] * 20), np.ones([1] * 20)]).result()[:, MEAN].tolist() == [1, 1]


def test_it_keeps_no_reference():
    arrays = [torch.ones(3), np.ones(3), torch.ones(3).to_sparse(), np.array(["a"]), [np.ones(2), np.int8(1)]]
    watched = [*arrays, *arrays[-1], arrays[0].untyped_storage(), torch.float32]
    before = [sys.getrefcount(each) for each in watched]
    summarise(arrays)
    assert [sys.getrefcount(each) for each in watched] == before


@pytest.mark.parametrize("size", [0, 15, 24])
def test_a_matrix_that_does_not_fit_is_refused(size):
    with pytest.raises(ValueError, match="a float64 for each item and column"):
        kernel.summarise([1.0], bytes([MIN, MAX]), bytearray(size), (frozenset(), torch.Tensor, torch.Tensor, {}))


def test_a_build_of_other_source_is_not_used(monkeypatch):
    monkeypatch.setattr(sys.modules["event_recorder.stats._kernel"], "INTERFACE", 0)
    assert runpy.run_path(kernel.__file__)["backend"]() == "NumPy"
