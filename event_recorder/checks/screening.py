"""Choosing the ranks of a large job that get every rule.

Ranks run one program, so most repeat each other. One scan of all their rows gives each a profile, and the first rank
with each profile stands for the rest.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import IN_ENGINE, Evidence
from event_recorder.storage.reader import Reader
from event_recorder.views.tables import Tables, grouped

#: Up to this many processes are all checked in full.
FEW = 8
_MOST_CHOSEN = 6
#: Less time than this is never a finding, and varies by chance.
_NOTICEABLE_S = 0.4


def choose(reader: Reader, processes: Sequence[Evidence]) -> list[Evidence]:
    """The first process, and one for each other profile, the rarest first. Unrelated processes are all chosen."""
    ranks = [process for process in processes if process.manifest.world_size > 1]
    if len(ranks) <= FEW:
        return list(processes)
    traits: dict[str, set[Hashable]] = defaultdict(set)
    for name, trait in _traits(Tables(reader, keeps=False)):
        traits[name].add(trait)
    alike: dict[Hashable, list[Evidence]] = defaultdict(list)
    for rank in ranks:
        manifest = rank.manifest
        profile = (rank.process.state, manifest.ended, frozenset(manifest.parts), frozenset(traits[manifest.process]))
        alike[profile].append(rank)
    firsts = [group[0] for group in sorted(alike.values(), key=len)]
    chosen = list(dict.fromkeys([ranks[0], *firsts]))[:_MOST_CHOSEN]
    return [process for process in processes if process in chosen or process.manifest.world_size == 1]


def _traits(job: Tables) -> Iterator[tuple[str, Hashable]]:
    """Each with the name of its process: how its runs went, what its tensors were like, and where its time went."""
    for row in job.totals("runs", ["process", "engine", "action"], count=("seq", "count"), last=("iteration", "max")):
        yield row.process, (row.engine, row.action, row.count, row.last)

    leaves = job.totals(
        "tensors",
        ["process", "engine", "source", "path"],
        nonfinite=("nonfinite", "max"),
        low=("min", "min"),
        high=("max", "max"),
    )
    for (engine, source, path), rows in grouped(leaves, "engine", "source", "path").items():
        sizes = [max(abs(row.low or 0), abs(row.high or 0)) for row in rows]
        for row, is_large in zip(rows, _stand_out(sizes, factor=10), strict=True):
            yield row.process, (engine, source, path, bool(row.nonfinite), row.low == row.high, is_large)

    ran = IN_ENGINE & (pc.field("status") == "ran")
    for table, what in (("dataloader_calls", "call"), ("handlers", "handler")):
        totals = job.totals(table, ["process", "engine", what], ran, ns=("duration_ns", "sum"), count=("seq", "count"))
        for key, rows in grouped(totals, "engine", what).items():
            for row, is_slow in zip(rows, _stand_out([row.ns for row in rows], factor=2), strict=True):
                yield row.process, (*key, row.count, is_slow and row.ns / 1e9 > _NOTICEABLE_S)


def _stand_out(values: list[float], factor: float) -> list[bool]:
    median = float(np.median(np.nan_to_num(values)))
    return [value > factor * median for value in values]
