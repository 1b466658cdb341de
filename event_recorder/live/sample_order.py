"""Which sample lies where in a batch that the user's own collate function made. Only a replay may run their code."""

from typing import Any

import torch

from event_recorder.introspect.torch.layers import tensors_in

Leaves = dict[str, torch.Tensor]


def sample_order(loader: Any, indices: list[int], batch: object) -> list[int] | None:
    """The data set's index for each row of the batch. None unless that is certain."""
    items = [loader.dataset[index] for index in indices]
    alone = {index: _leaves(loader.collate_fn([item]), 1) for index, item in zip(indices, items, strict=True)}

    def order_in(whole: object) -> list[int] | None:
        leaves = _leaves(whole, len(indices))
        rows = [[index for index, own in alone.items() if _lies_at(own, leaves, row)] for row in range(len(indices))]
        return [fitting[0] for fitting in rows] if all(len(fitting) == 1 for fitting in rows) else None

    if order := order_in(batch):
        return order
    # Augmentation has changed the samples since. Their places are known if the function keeps any order it is given.
    keeps_order = (
        order_in(loader.collate_fn(items)) == indices == (order_in(loader.collate_fn(items[::-1])) or [])[::-1]
    )
    return indices if keeps_order else None


def _leaves(batch: object, size: int) -> Leaves:
    return {path: leaf.cpu() for path, leaf in tensors_in(batch) if leaf.ndim and len(leaf) == size}


def _lies_at(alone: Leaves, whole: Leaves, row: int) -> bool:
    """Whether the row is that sample, with or without padding at its ends."""
    paths = alone.keys() & whole.keys()
    for path in paths:
        sample = alone[path][0]
        unpadded = whole[path][row][tuple(map(slice, sample.shape))]
        if unpadded.shape != sample.shape or not torch.allclose(unpadded, sample, rtol=0, atol=0, equal_nan=True):
            return False
    return bool(paths)
