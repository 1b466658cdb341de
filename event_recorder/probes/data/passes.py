"""The `sample_*` tables: hashing the samples of the first passes over each data set."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.data import DataLoader

from event_recorder.identity import ByIdentity, Numbering, is_a
from event_recorder.introspect.python.lengths import UNKNOWN, length_of
from event_recorder.introspect.torch.loaders import dataset_of, dropped_by, in_source, sampler_of
from event_recorder.introspect.torch.samples import OnDevice, Samples, split
from event_recorder.probes.construction import made_at, note_made
from event_recorder.probes.data import counts
from event_recorder.probes.data.indices import Indices
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel, Row

#: A first pass is hashed up to whichever comes first. Its hashes take 8 bytes for each leaf of each sample.
MOST_SAMPLES = 65_536
MOST_BATCHES = 1024
#: A second pass only has to show whether samples come out as before.
MOST_REPEATED_BATCHES = 32
#: For each engine, so that one that is given new data all the time does not go on paying.
MOST_PASSES = 12
#: Of each sort, training and evaluation: how many of the latest passes stay in memory to be compared.
MOST_KEPT = 4


@dataclass
class _Kept:
    id: int
    engine_id: int | None
    dataset_id: int
    samples: counts.Pass
    was_repeated: bool = False


@dataclass
class _Look:
    """A pass that is being hashed."""

    dataset_id: int
    #: The first pass over its data set, if this is a second one.
    repeats: _Kept | None
    #: Its row in `sample_passes`, if this is the first pass over its loader.
    row: Row | None
    most_batches: int
    batches: list[Samples] = field(default_factory=list)
    indices: list[list[int] | None] = field(default_factory=list)
    samples: int = 0
    trains: bool = False


_pass_ids = itertools.count(1)
_datasets = Numbering()
#: By engine: the data that it has been given.
_seen: ByIdentity[list[int]] = ByIdentity()
#: By whether they train. They hold nothing of the user's.
_kept: dict[bool, deque[_Kept]] = {trains: deque(maxlen=MOST_KEPT) for trains in (False, True)}


def install(patches: Patches) -> None:
    register(patches, Passes)
    patches.after(DataLoader, "__init__", note_made)
    patches.on_undo(_seen.clear)
    for passes in _kept.values():
        patches.on_undo(passes.clear)


def _number(data: object) -> int:
    """A list cannot be referred to weakly. It is known by its address, which another may come to have."""
    return _datasets(data) if type(data).__weakrefoffset__ else -id(data)


class Passes(Probe):
    """A pass begins with an epoch. It lasts for the data's length or, if that is unknown, for the epoch."""

    channel = Channel.DATA
    _look: _Look | None = None
    _length = UNKNOWN
    _data_address = 0
    _may_begin = False

    def epoch_started(self) -> None:
        self._may_begin = True

    def before_step(self, batch: object) -> None:
        if self._look is None and not self._may_begin:
            return
        data = self.run.engine.state.dataloader
        if self._look is not None and (id(data) != self._data_address or self._is_full(self._look)):
            self._finish()
        if self._look is None and self._may_begin:
            self._look = self._begin(data)
        self._may_begin = False
        if self._look is not None:
            self._add(self._look, batch)

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        if self._look is not None:
            self._look.trains = True

    def epoch_ended(self) -> None:
        if self._look is not None and (self._length == UNKNOWN or self._is_full(self._look)):
            self._finish()

    def run_ended(self, outcome: str) -> None:
        self._finish()

    def _is_full(self, look: _Look) -> bool:
        return len(look.batches) >= look.most_batches or look.samples >= MOST_SAMPLES

    def _begin(self, data: object) -> _Look | None:
        seen = _seen.setdefault(self.run.engine, list)
        if data is None or len(seen) >= MOST_PASSES:
            return None
        dataset = dataset_of(data)
        data_id = _number(data)
        dataset_id = _number(dataset) if type(dataset).__weakrefoffset__ else data_id
        own = (one for passes in _kept.values() for one in passes if one.engine_id == self.run.engine_id)
        first = next((one for one in own if one.dataset_id == dataset_id), None)
        repeats = None if first is None or first.was_repeated or dataset_id < 0 else first
        if data_id in seen and repeats is None:
            return None
        if repeats is not None:
            repeats.was_repeated = True
        self._length, self._data_address = length_of(data), id(data)
        most = MOST_REPEATED_BATCHES if data_id in seen else MOST_BATCHES
        look = _Look(dataset_id, repeats, None, most if self._length == UNKNOWN else min(most, self._length))
        if data_id not in seen:
            seen.append(data_id)
            began = self.run.root.iteration
            look.row = {
                "pass_id": next(_pass_ids),
                "location": made_at.get(data),
                "dataset_id": dataset_id if dataset_id > 0 else None,
                "began": began if type(began) is int else None,
                "available": self._length,
                "dropped": dropped_by(data),
            }
        return look

    def _add(self, look: _Look, batch: object) -> None:
        self._look = None  # unless the batch can be hashed
        try:
            samples = split(batch, MOST_SAMPLES - look.samples, look.batches[0] if look.batches else None)
        except OnDevice:
            self.run.note_blind_spot("samples", "its batches are on a device already, and reading them would wait")
            return
        if samples is not None:
            followed = Indices.of(self.run)
            delivery = None if followed is None else followed.current
            look.batches.append(samples)
            look.indices.append(delivery.indices if delivery and delivery.is_in_order else None)
            look.samples += samples.size
            self._look = look

    def _finish(self) -> None:
        look, self._look = self._look, None
        if look is None or not look.batches:
            return
        samples = counts.Pass(look.batches, look.indices)
        if not samples.columns:
            return
        if look.repeats is not None:
            for row in counts.compare_repeat(look.repeats.samples, samples):
                write_row("sample_comparisons", {"kind": "repeat", "pass_id": look.repeats.id, **row})
        if look.row is not None:
            samples.source = self._source(samples)
            kept = _Kept(look.row["pass_id"], self.run.engine_id, look.dataset_id, samples, look.repeats is not None)
            write_row("sample_passes", {**look.row, "trains": look.trains, **counts.describe(samples)})
            for row in counts.describe_labels(samples):
                write_row("sample_labels", {"pass_id": kept.id, **row})
            _kept[look.trains].append(kept)
            for other in _kept[not look.trains]:
                if look.trains:
                    _compare(kept, other)
                else:
                    _compare(other, kept)

    def _source(self, samples: counts.Pass) -> counts.Source | None:
        data = self.run.engine.state.dataloader
        if samples.indices is None or id(data) != self._data_address or not is_a(data, DataLoader):
            return None
        found = in_source(dataset_of(data), samples.indices)
        if found is None:
            return None
        source, indices = found
        length = length_of(source)
        is_split = 0 < length_of(sampler_of(data)) < length
        return counts.Source(_number(source), (type(source).__qualname__, length), indices, is_split)


def _compare(training: _Kept, evaluation: _Kept) -> None:
    pair = {"pass_id": evaluation.id, "training_pass_id": training.id}
    shared = counts.shared_samples(training.samples, evaluation.samples)
    if shared is not None:
        by_index = counts.shared_indices(training.samples, evaluation.samples)
        write_row("sample_comparisons", {"kind": "overlap", **pair, "shared": shared, "shared_indices": by_index})
    for row in counts.unseen_labels(training.samples, evaluation.samples):
        write_row("sample_comparisons", {"kind": "labels", **pair, **row})
