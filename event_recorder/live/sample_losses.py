"""Each sample's own share of a loss, from the terms that the loss is reduced from."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from event_recorder.identity import ByIdentity
from event_recorder.introspect.torch.autograd import MAX_NODES, Node, inputs_of
from event_recorder.introspect.torch.layers import tensors_in
from event_recorder.introspect.torch.losses import LOSS_CALLS

_MEANS, _SUMS = (torch.mean, torch.Tensor.mean), (torch.sum, torch.Tensor.sum)
_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _Reached(BaseException):
    """Ends the step at the backward pass that is asked about."""


def sample_losses(step: Callable[[], object], batch: object, size: int, passes: int) -> list[float] | None:
    """Run the step up to its nth backward pass. The mean of the result is about that pass's loss.

    None if the loss is not reduced from anything that has a row for each sample.
    """
    terms = _Terms(batch, size, passes)
    with suppress(_Reached), terms:
        step()
    return None if terms.shares is None else terms.shares.tolist()


class _Terms(TorchFunctionMode):
    """A function mode may change results, so this is not the pass that is compared with the recorded one."""

    def __init__(self, batch: object, size: int, passes: int) -> None:
        super().__init__()
        self._leaves = [leaf for _, leaf in tensors_in(batch) if leaf.ndim and len(leaf) == size]
        self._size, self._passes_left = size, passes
        #: By its autograd node: a reduced term, and what each sample would make of it alone.
        self._terms: dict[Node, tuple[torch.Tensor, torch.Tensor]] = {}
        #: What is computed from parameters alone, such as a penalty, belongs to no sample, whatever its shape.
        self._of_parameters: ByIdentity[bool] = ByIdentity()
        #: Where sequences are as long as the batch is large, their first axis may then be time.
        self._has_swapped_axes = False
        self.shares: torch.Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _BACKWARDS:
            root = tensors_in(args[0])[0][1]
            self._passes_left -= root.numel() == 1
            if not self._passes_left:
                self.shares = self._shares_in(root)
                raise _Reached
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if result.shape[:2] == (self._size, self._size):
            self._has_swapped_axes |= result.layout is torch.strided and result.stride(0) < result.stride(1)
        if result.grad_fn is None:
            return result
        operands = [tensor for _, tensor in tensors_in((args, kwargs))]
        if all(isinstance(each, torch.nn.Parameter) or self._of_parameters.get(each) for each in operands):
            self._of_parameters.put(result, True)
        elif result.ndim == 0:
            with torch.no_grad():
                own = self._by_sample(function, args, kwargs)
            if own is not None:
                self._terms[result.grad_fn] = result, own
        return result

    def _by_sample(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        target = None
        if function in _MEANS or function in _SUMS:
            values, is_sum = args[0], function in _SUMS
        elif id(getattr(function, "__code__", None)) in LOSS_CALLS and "reduction" in kwargs:
            values, is_sum = function(*args, **kwargs | {"reduction": "none"}), kwargs["reduction"] == "sum"
            target = args[1] if len(args) > 1 else None
        else:
            return None
        if not values.ndim or not (len(values) == self._size or self._is_flattened_batch(target)):
            return None
        if self._has_swapped_axes and values.shape[1:2] == (self._size,):
            return None
        rows: torch.Tensor = values.as_subclass(torch.Tensor).double().reshape(self._size, -1)
        if is_sum:
            return rows.sum(1) * self._size
        if isinstance(target, torch.Tensor) and target.shape == values.shape and kwargs.get("ignore_index") is not None:
            counted: torch.Tensor = (target != kwargs["ignore_index"]).reshape(self._size, -1).sum(1)
            return rows.sum(1) / counted.clamp(min=1)
        return rows.mean(1)

    def _is_flattened_batch(self, target: object) -> bool:
        """Whether the targets are a leaf of the batch, or the end of each of its rows, one sample after another."""
        if not isinstance(target, torch.Tensor) or not target.numel() or target.numel() % self._size:
            return False
        rows = target.reshape(self._size, -1).cpu().double()
        ends = (leaf.reshape(self._size, -1)[:, -rows.shape[1] :].cpu().double() for leaf in self._leaves)
        return any(torch.equal(end, rows) for end in ends)

    def _shares_in(self, root: torch.Tensor) -> torch.Tensor | None:
        """Only the terms nearest to the loss count, each with the weight that it has there."""
        found, nodes = [], [root.grad_fn]
        for node in nodes:
            if node in self._terms:
                found.append(self._terms[node])
            elif node is not None and len(nodes) < MAX_NODES:
                nodes += [child for child in inputs_of(node) if child not in nodes]
        if not found:
            return None
        weights = torch.autograd.grad(root, [term for term, _ in found])
        return torch.stack([own * float(weight) for (_, own), weight in zip(found, weights, strict=True)]).sum(0)
