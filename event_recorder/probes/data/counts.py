"""Counting over the hashed samples of a pass. The hashes stay in memory; only these counts are written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from event_recorder.introspect.torch.samples import Holds, Keys, Leaf, Samples
from event_recorder.schema import Row

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


@dataclass
class Column:
    """One leaf over a whole pass."""

    holds: Holds
    keys: Keys
    variety: int
    #: None if it differs between batches, as with padding.
    shape: tuple[int, ...] | None

    @classmethod
    def of(cls, leaves: list[Leaf]) -> "Column":
        first = leaves[0]
        shape = first.shape if all(leaf.shape == first.shape for leaf in leaves) else None
        hot = [leaf.hot for leaf in leaves if leaf.hot is not None]
        if len(hot) == len(leaves):
            return cls("label", np.concatenate(hot), 0, shape)
        keys = np.concatenate([leaf.keys for leaf in leaves])
        holds: Holds = next((leaf.holds for leaf in leaves if leaf.holds != "number"), "number")
        if holds == "number" and all(map(float.is_integer, keys.view(np.float64).tolist())):
            holds = "label"
        return cls(holds, keys, first.variety, shape)


@dataclass(frozen=True)
class Source:
    """The data set behind a loader's subsets and wrappers."""

    id: int
    #: Two data sets of one class and length may be the same files, opened with two transforms.
    kind: tuple[str, int]
    #: Of each sample of a pass.
    indices: NDArray[np.int64]
    #: The loader takes only some of its samples.
    is_split: bool


class Pass:
    """The samples of consecutive batches of one engine."""

    def __init__(self, batches: list[Samples], indices: list[list[int] | None]) -> None:
        self.sizes = np.array([batch.size for batch in batches])
        self.size = int(self.sizes.sum())
        paths = [path for path in batches[0].leaves if all(path in batch.leaves for batch in batches)]
        self.columns = {path: Column.of([batch.leaves[path] for batch in batches]) for path in paths}
        self.exact = all(batch.exact and len(batch.leaves) == len(paths) for batch in batches)
        #: Of each sample in its data set. None if unknown, as where one index gives several samples.
        self.indices: NDArray[np.int64] | None = None
        known = [some for some, batch in zip(indices, batches, strict=True) if some and len(some) == batch.size]
        if len(known) == len(batches):
            self.indices = np.concatenate(known)
        self.source: Source | None = None

    def holding(self, *kinds: Holds) -> list[str]:
        return [path for path, column in self.columns.items() if column.holds in kinds]

    @cached_property
    def inputs(self) -> list[str]:
        """The leaves that identify a sample. Text comes second, as it is often a file's name."""
        return self.holding("floats", "bytes", "integers") or self.holding("text") or list(self.columns)

    def keys(self, paths: Iterable[str]) -> Keys:
        joint = np.zeros(self.size, np.uint64)
        for path in sorted(paths):
            joint = (joint + self.columns[path].keys) * _MIXER
            joint ^= joint >> _HALF
        return joint

    def keys_without(self, label: str) -> Keys | None:
        """None for a table of single numbers, whose rows are equal by chance."""
        others = [path for path in self.columns if path != label]
        return self.keys(others) if self.holding("floats", "bytes", "integers", "text") else None


def _frequencies(keys: Keys) -> NDArray[np.intp]:
    return np.unique(keys, return_counts=True)[1]


def _pairs(frequencies: NDArray[np.intp]) -> int:
    return int((frequencies * (frequencies - 1) // 2).sum())


def describe(one: Pass) -> Row:
    frequencies = _frequencies(one.keys(one.inputs))
    return {
        "batches": len(one.sizes),
        "samples": one.size,
        "inputs": ",".join(one.inputs),
        "exact": one.exact,
        "variety": max((one.columns[path].variety for path in one.inputs), default=0),
        "distinct": len(frequencies),
        "distinct_indices": None if one.indices is None else len(set(one.indices.tolist())),
        "repeated": int(frequencies[frequencies > 1].sum()),
        "equal_pairs": _pairs(frequencies),
    }


def describe_labels(one: Pass) -> Iterator[Row]:
    starts = np.cumsum(one.sizes) - one.sizes
    for path in one.holding("label"):
        labels = one.columns[path].keys
        frequencies = _frequencies(labels)
        row: Row = {
            "path": path,
            "classes": len(frequencies),
            "singletons": int((frequencies == 1).sum()),
            "chance": float(((frequencies / one.size) ** 2).sum()),
            "changes": int((labels[1:] != labels[:-1]).sum()),
            "uniform_batches": int((np.minimum.reduceat(labels, starts) == np.maximum.reduceat(labels, starts)).sum()),
        }
        if (others := one.keys_without(path)) is not None:
            row["equal_pairs"] = _pairs(_frequencies(others))
            row["agreeing_pairs"] = _pairs(_frequencies(one.keys(one.columns)))
        yield row


def _common_numbers(one: Pass, other: Pass) -> list[str]:
    return [path for path in one.holding("label", "number") if path in other.holding("label", "number")]


def shared_samples(training: Pass, evaluation: Pass) -> int | None:
    """None if the evaluation's batches lack an input of the training's, and have one of their own besides."""
    common = set(training.inputs) & set(evaluation.inputs)
    if not common or common not in (set(training.inputs), set(evaluation.inputs)):
        return None
    # One user's features beside another item's id are another sample.
    common |= set(_common_numbers(training, evaluation))
    return int(np.isin(evaluation.keys(common), training.keys(common)).sum())


def shared_indices(training: Pass, evaluation: Pass) -> int | None:
    """This sees through augmentation. None unless both come from one source, as its labels must confirm."""
    ours, theirs = training.source, evaluation.source
    if ours is None or theirs is None or ours.kind != theirs.kind:
        return None
    labels = _common_numbers(training, evaluation)
    if ours.id != theirs.id and not (labels and (ours.is_split or theirs.is_split)):
        return None
    _, trained, evaluated = np.intersect1d(ours.indices, theirs.indices, return_indices=True)
    if not np.array_equal(training.keys(labels)[trained], evaluation.keys(labels)[evaluated]):
        return None
    return int(np.isin(theirs.indices, ours.indices).sum())


def unseen_labels(training: Pass, evaluation: Pass) -> Iterator[Row]:
    for path in evaluation.holding("label"):
        if path in training.holding("label"):
            labels = evaluation.columns[path].keys
            unseen = labels[~np.isin(labels, training.columns[path].keys)]
            yield {"path": path, "unseen_classes": len(_frequencies(unseen)), "unseen_samples": len(unseen)}


def compare_repeat(first: Pass, second: Pass) -> Iterator[Row]:
    by_index = first.indices is not None and second.indices is not None
    if first.indices is not None and second.indices is not None:
        _, before, after = np.intersect1d(first.indices, second.indices, return_indices=True)
    else:
        before = after = np.arange(min(first.size, second.size))
    for path, old in first.columns.items():
        new = second.columns.get(path)
        if new is None or old.shape is None or (old.shape, old.holds) != (new.shape, new.holds):
            continue
        row: Row = {"path": path, "holds": old.holds, "shape": old.shape, "by_index": by_index, "compared": len(before)}
        yield row | {"changed": int((old.keys[before] != new.keys[after]).sum())}
