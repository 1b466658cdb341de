"""Finding the sampler of a DataLoader."""

from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.objects import ABSENT, field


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
