"""Following which indices a DataLoader's iterator hands out, from the private fields of torch's iterators."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind, default_collate

from event_recorder.identity import Numbering, is_a, is_one_of
from event_recorder.introspect.python.lengths import UNKNOWN, length_of
from event_recorder.introspect.python.objects import ABSENT, attributes, field
from event_recorder.introspect.python.values import items_of, leaves
from event_recorder.introspect.torch.tensors import host_number, is_array, unobserved

LoaderIterator = _BaseDataLoaderIter
_INDEX_TYPES = {int, np.int64, np.int32, torch.Tensor}
_MOST_WRAPPERS = 8
_data_numbers = Numbering()


def dataset_of(data: object) -> object:
    """A DataLoader's data set. Any other data is its own."""
    return field(data, "dataset") if is_a(data, DataLoader) else data


def dropped_by(data: object) -> int:
    """How many samples a DataLoader leaves out of each pass, since they do not fill a batch."""
    batcher = field(data, "batch_sampler")
    if type(batcher) is not BatchSampler or batcher.drop_last is not True:
        return 0
    return max(length_of(batcher.sampler), 0) % batcher.batch_size


def data_number(data: object) -> int | None:
    """A number for the samples that `data` gives. A new loader of a data set keeps it, and so does a list's copy."""
    sampler = sampler_of(data)
    takes_all = is_one_of(sampler, SequentialSampler, RandomSampler, DistributedSampler)
    if takes_all or is_one_of(dataset_of(data), IterableDataset):
        data = dataset_of(data)
    elif sampler is not None:
        data = sampler
    if type(data).__weakrefoffset__:
        return _data_numbers(data)
    # A list cannot be referred to weakly, and another may come to have its address. Its first array stands for it.
    items = items_of(data)
    arrays = [leaf for _, leaf in leaves(items[0]) if is_array(leaf)] if items else []
    return _data_numbers.of_part(arrays[0], len(items)) if items and arrays else None


@unobserved
def in_source(dataset: object, indices: NDArray[np.int64]) -> tuple[object, NDArray[np.int64]] | None:
    """The data set behind any subsets and wrappers, and where these samples are in it.

    A wrapper that holds one data set of its own length, as one that adds a transform does, is taken to keep its order.
    """
    for _ in range(_MOST_WRAPPERS):
        if is_a(dataset, Subset):
            chosen = _look_up(field(dataset, "indices"), indices)
            if chosen is None:
                return None
            dataset, indices = field(dataset, "dataset"), np.array(chosen)
            continue
        inner = [value for value in attributes(dataset).values() if is_a(value, Dataset)]
        if len(inner) != 1 or length_of(dataset) == UNKNOWN or length_of(dataset) != length_of(inner[0]):
            break
        dataset = inner[0]
    return dataset, indices


def _look_up(table: Any, indices: NDArray[np.int64]) -> list[int] | None:
    is_sequence = type(table) in (list, tuple, range)
    is_vector = type(table) in (np.ndarray, torch.Tensor) and table.ndim == 1
    if not (is_sequence or is_vector) or indices.min() < 0 or indices.max() >= len(table):
        return None
    if is_sequence:
        return as_indices([table[index] for index in indices.tolist()])
    return as_indices(table[indices]) if type(table) is np.ndarray or table.is_cpu else None


def as_indices(drawn: Any) -> list[int] | None:
    """A copy of what a sampler gave, if that is whole numbers. Any other key could be a path or a person's id."""
    items = drawn if type(drawn) in (list, tuple, range) else _listed(drawn)
    kinds = set(map(type, items))
    if kinds == {int}:
        return list(items)
    if not kinds or not kinds <= _INDEX_TYPES:
        return None
    numbers = [host_number(item) for item in items]
    whole = [int(number) for number in numbers if number is not None and number.is_integer()]
    return whole if len(whole) == len(numbers) else None


def _listed(drawn: Any) -> list[Any]:
    if type(drawn) is np.ndarray or (type(drawn) is torch.Tensor and drawn.is_cpu):
        with torch._C.DisableTorchFunction():
            return list(drawn.tolist()) if drawn.ndim == 1 else [drawn]
    return [drawn]


@dataclass(slots=True)
class Delivery:
    """A batch that an iterator is about to return."""

    iterator: "weakref.ref[LoaderIterator]"
    #: What the sampler gave. Few batches' indices are ever asked for, so it is not converted until then.
    drawn: object
    #: How many batches the iterator had returned before.
    position: int
    #: The samples lie along the first axis of each leaf, in the order of their indices.
    is_in_order: bool

    @property
    def indices(self) -> list[int] | None:
        return as_indices(self.drawn)

    @property
    def has_failed(self) -> bool:
        """Asked after the fetch: whether it raised instead."""
        iterator = self.iterator()
        return iterator is not None and iterator._num_yielded == self.position


class Requests:
    """The batches that one iterator has asked its sampler for, and not yet returned."""

    def __init__(self, iterator: LoaderIterator) -> None:
        self._iterator = weakref.ref(iterator)
        self._has_indices = iterator._dataset_kind == _DatasetKind.Map
        self._has_workers = iterator._num_workers > 0
        # Any other way to collate may sort the samples, drop some, or put time first.
        self._keeps_order = iterator._collate_fn is default_collate and iterator._auto_collation
        self._with_workers: dict[int, object] = {}
        if self._has_workers and not {"_send_idx", "_task_info"} <= attributes(iterator).keys():
            self._has_indices = False

    def before_draw(self, iterator: Any) -> Delivery | None:
        """With workers, an iterator draws once more just after it has taken a finished batch off its list of tasks."""
        if not self._with_workers:
            return None
        if iterator._send_idx == 0:  # persistent workers begin another pass
            self._with_workers.clear()
        for task in self._with_workers:
            if task not in iterator._task_info:
                return Delivery(self._iterator, self._with_workers.pop(task), iterator._num_yielded, self._keeps_order)
        return None

    def after_draw(self, iterator: Any, drawn: object) -> Delivery | None:
        """Without workers, it fetches what it has drawn at once."""
        if not self._has_indices:
            return None
        if type(drawn) is list:  # a sampler may fill the same list again
            drawn = drawn.copy()
        elif not is_array(drawn):  # any other key is the user's object, which must not be kept alive
            drawn = as_indices(drawn)
        if self._has_workers:
            self._with_workers[iterator._send_idx] = drawn
            return None
        return Delivery(self._iterator, drawn, iterator._num_yielded, self._keeps_order)


def sampler_of(data: object) -> object | None:
    """The one that gives the indices of single samples."""
    if not is_a(data, DataLoader):
        return None
    batched = field(field(data, "batch_sampler"), "sampler")
    sampler: object = field(data, "sampler") if batched is ABSENT else batched
    return None if sampler is ABSENT else sampler


def shuffled_by(data: object) -> str | None:
    """The sampler's class, if it is meant to shuffle."""
    sampler = sampler_of(data)
    is_random = is_one_of(sampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    return type(sampler).__name__ if is_random or field(sampler, "shuffle") is True else None
