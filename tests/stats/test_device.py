"""What statistics cost an accelerator, counted on meta and CPU tensors. test_summary.py checks their values."""

import itertools
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from event_recorder.stats import device
from event_recorder.stats.columns import NONFINITE, NORM, STATISTICS
from event_recorder.stats.numbers import Numbers, is_null
from event_recorder.stats.summary import summarise

MB = 10**6


class Ledger(TorchDispatchMode):
    """Counts operations, and the memory of the tensors that they make."""

    def __init__(self):
        super().__init__()
        self.operations, self.dtypes, self.held, self.peak = [], set(), 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.append(operation)
        if not any(returned.alias_info for returned in operation._schema.returns):
            for tensor in tree_leaves(result):
                self.dtypes.add(tensor.dtype)
                self._add(tensor.nbytes)
                weakref.finalize(tensor, self._add, -tensor.nbytes)
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def cost_of(tensors):
    """Meta tensors have no values, so anything that would wait for a device raises."""
    with Ledger() as ledger:
        device.add_statistics(Numbers(len(tensors), STATISTICS), list(enumerate(tensors)))
    return ledger


def gpt2_medium(dtype):
    width = 1024
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*linears, *((outputs,) for _, outputs in linears), *[(width,)] * 4]
    shapes = [(50257, width), (1024, width), *layer * 24, (width,), (width,)]
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gpt2_mediums_gradients_take_few_operations(dtype):
    gradients = gpt2_medium(dtype)
    ledger = cost_of(gradients)
    assert len(gradients) == 292
    assert len(ledger.operations) <= 190  # which leaves ten for the transfer
    assert ledger.peak <= 128 * MB
    assert ledger.dtypes == {torch.float32}


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32, torch.float64, torch.complex64]
)
def test_memory_is_bounded_whatever_the_tensor(dtype):
    huge = torch.empty(3, 10**4, 10**4, dtype=dtype, device="meta")
    ledger = cost_of([huge, huge[:, ::2, 1:], huge.view(-1), *huge[0].split(100)])
    assert ledger.peak <= 128 * MB
    assert (torch.float64 in ledger.dtypes) == (dtype is torch.float64)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_operations_make_no_copies_of_their_own(dtype, monkeypatch):
    """The allocator sees what the ledger cannot, such as the int64 copy inside `bool.sum()`."""
    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    monkeypatch.setattr(device, "WORKSPACE_BYTES", MB)
    large = torch.ones(1000, 1000, dtype=dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        numbers = summarise([large, large[:, ::2], *large.split(100)], fingerprints=True)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert MB <= max(itertools.accumulate(event.nbytes() for event in events)) < 1.1 * MB
    assert numbers.result()[0, NORM] == pytest.approx(1000)


def test_a_tensor_in_many_blocks_gives_the_same_numbers(monkeypatch):
    values = torch.randn(50, 40, generator=torch.Generator().manual_seed(0)) + torch.arange(50)[:, None]
    spoilt = values.clone().fill_diagonal_(torch.inf)
    expected = summarise([values, spoilt]).result()
    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    monkeypatch.setattr(device, "WORKSPACE_BYTES", 1000)
    found = summarise([values, spoilt]).result()
    assert found == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert found[1, NONFINITE] == 40


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_users_context_makes_no_difference(path, dtype, context):
    tensors = [torch.arange(5).to(dtype)] * 2
    with context():
        found = summarise(tensors, fingerprints=True).result()
    assert found.tolist() == summarise(tensors, fingerprints=True).result().tolist()


def test_the_workspace_shrinks_with_free_memory_and_running_out_skips_the_measurement(monkeypatch):
    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    monkeypatch.setattr(device, "_free", {})
    monkeypatch.setattr(device, "free_bytes", lambda _: 8 * MB)
    room, reduce = 2 * MB, device._reduce

    def reduce_within_room(stack, dtype):
        if sum(tensor.numel() for tensor in stack) * dtype.itemsize > room:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return reduce(stack, dtype)

    monkeypatch.setattr(device, "_reduce", reduce_within_room)
    assert summarise([torch.ones(4 * MB)]).result()[0, NORM] == pytest.approx(2000)
    room = 0
    assert is_null(summarise([torch.ones(4 * MB)]).result()).all()
