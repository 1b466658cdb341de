"""Any tensor, as a batch, a buffer, a layer's output or a loss's argument, is recorded and left as it was.

`make sanitize` runs this under the sanitisers.
"""

import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ignite.engine import Engine
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import event_recorder as er
from tests.support import needs, needs_torchscript, rows

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in DTYPES if "qint" not in str(dtype) and "quint" not in str(dtype)]


class Marked(torch.Tensor):
    pass


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


VIEWS = [
    lambda tensor: tensor,
    lambda tensor: tensor[1:],
    lambda tensor: tensor[:, -1],
    lambda tensor: tensor[2, 1],
    lambda tensor: tensor[:0],
    lambda tensor: tensor.T,
    lambda tensor: tensor[::2, 1::2],
    lambda tensor: tensor[1:2].expand(5, -1),
    torch.conj,
    torch._neg_view,
]
WRAPPERS = [
    lambda tensor: tensor,
    lambda tensor: tensor.as_subclass(Marked),
    lambda tensor: nn.Parameter(tensor, requires_grad=False),
    lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype),
    lambda tensor: tensor.to("meta"),
    lambda tensor: torch._subclasses.FakeTensorMode().from_tensor(tensor),
    lambda tensor: torch.nested.nested_tensor([tensor, tensor[1:]]),
    torch._to_functional_tensor,
    torch.Tensor.to_sparse,
    torch.Tensor.to_sparse_csr,
    torch.Tensor.to_mkldnn,
    torch.inference_mode()(torch.clone),
    freed,
]


#: Recipes rather than tensors, many of which cannot be printed.
RECIPES = st.tuples(*map(st.sampled_from, ([torch.float32] * 8 + DTYPES, WRAPPERS, VIEWS)))


def make(dtype, wrapper, view):
    tensor = torch.arange(12 * dtype.itemsize, dtype=torch.uint8).view(dtype).reshape(3, 4)
    for change in (wrapper, view):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tensor = change(tensor)
        except Exception:  # torch has no such combination
            pass
    return tensor


def is_resizable(tensor):
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.untyped_storage().resizable()


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, tensor):
        return tensor


@needs("torch", "2.3", "a storage tells whether it can be resized")
@settings(max_examples=25, phases=[Phase.generate])
@given(st.lists(RECIPES, min_size=12, max_size=12))
def test_kernel_and_readers_take_any_tensor(recipes):
    def step(engine, batch):
        model(batch[0])
        functional.mse_loss(model.weight, torch.zeros(1)).backward()
        engine.state.metrics["odd"] = engine.state.odd = batch[0]
        return batch

    model, held = Passing(), [[make(*recipe)] for recipe in recipes]
    for number, (tensor,) in enumerate(held):
        model.register_buffer(f"odd{number}", tensor)
    before = [is_resizable(tensor) for (tensor,) in held]
    with er.record(inspect="1-12") as recording, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Engine(step).run(held)
    assert [is_resizable(tensor) for (tensor,) in held] == before
    assert (recording.row_count("tensors"), recording.gaps()) == (24, [])


def test_kernel_takes_a_slice_under_functionalize(recording):
    class LastStep(nn.Module):
        def forward(self, sequence):
            return sequence[:, -1]

    model = torch.func.functionalize(nn.Sequential(nn.Linear(4, 8), LastStep()))
    assert Engine(lambda engine, batch: model(batch).shape).run([torch.ones(2, 5, 4)]).output == (2, 8)


def test_a_loaded_buffer_can_still_grow(recording):
    model = nn.Linear(8, 8)
    model.register_buffer("prototypes", torch.ones(10, 8))
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    Engine(lambda engine, classes: model.prototypes.resize_(classes, 8)).run([20])
    assert model.prototypes.shape == (20, 8)


def test_a_symbolic_size_stays_symbolic(recording):
    def flat(weights, inputs):
        return torch.func.functional_call(model, weights, (inputs,)).reshape(inputs.shape[0] * 3)

    model = nn.Linear(4, 3)
    weights = dict(model.named_parameters())
    engine = Engine(lambda engine, batch: make_fx(flat, tracing_mode="symbolic")(weights, batch))
    assert engine.run([torch.ones(7, 4)]).output(weights, torch.ones(5, 4)).shape == (15,)


def test_fast_weights_give_no_warning(recording):
    def step(engine, batch):
        model._parameters["weight"] = slow * 0.9
        model(batch).sum().backward()
        model._parameters["weight"] = slow

    model = nn.Linear(4, 3, bias=False)
    slow = model.weight
    Engine(step).run([torch.ones(2, 4)] * 2)
    assert recording.row_count("warnings") == 0


@needs("torch", "2.3", "uint16")
@pytest.mark.parametrize("dtype", ["uint16", "float8_e5m2"])
def test_targets_of_a_rare_dtype_are_found_in_the_batch(recording, dtype):
    model = nn.Linear(2, 3)
    batch = torch.ones(4, 2), torch.tensor([0, 1, 2, 1]).to(getattr(torch, dtype))
    Engine(lambda engine, batch: functional.cross_entropy(model(batch[0]), batch[1].long()).backward()).run([batch])
    assert rows(recording.losses, "target_path") == ["1"]


def test_a_loss_of_a_tensor_subclass_is_one_call(recording):
    batch = torch.ones(4, 1, requires_grad=True).as_subclass(Marked)
    Engine(lambda engine, batch: functional.mse_loss(batch, torch.ones(4, 1))).run([batch])
    assert recording.row_count("losses") == 1


@needs_torchscript
def test_frozen_torchscript_and_odd_fields_are_recorded_in_full(recording):
    frozen, odd = torch.jit.freeze(torch.jit.script(nn.Linear(4, 2).eval())), nn.Linear(4, 2)
    odd.mode = np.array([0.5, 1.5])
    Engine(lambda engine, batch: frozen(batch) + odd(batch)).run([torch.ones(3, 4)])
    assert (recording.arrow("layers")["shape"].to_pylist(), recording.gaps()) == ([[3, 2], [3, 2]], [])
