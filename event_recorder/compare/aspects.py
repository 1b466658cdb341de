"""What `diff` compares: the tables' `compared` traits, and which of their rows count."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from event_recorder.schema import TABLES, Compared, Table, channel_names
from event_recorder.views.tables import Tables

#: Names under which scripts keep clock readings, which differ between any two runs.
CLOCK_NAMES = re.compile(
    r"(?i)(^|[^a-z])(times?|timer|timestamp|elapsed|duration|seconds|secs?|ms|eta|speed|throughput|[fw]ps)([^a-z]|$)"
)


@dataclass(frozen=True)
class Aspect:
    table: Table
    compared: Compared

    @property
    def what(self) -> str:
        return self.compared.what

    @property
    def channel(self) -> str:
        return channel_names(self.table.channel if self.compared.part is None else self.compared.part[0])[0]

    @property
    def is_measured(self) -> bool:
        """Its rows are numbers taken during a step, rather than things that happened."""
        return bool(self.table.measured) and bool(self.compared.numbers)

    @property
    def rows(self) -> pc.Expression:
        if self.compared.part is not None:
            return pc.field("source") == self.compared.part[1]
        if self.table.name == "state_changes":  # these keys have aspects of their own
            return ~pc.starts_with(pc.field("key").cast("string"), "lr.") & ~pc.field("key").isin(["output", "batch"])
        if self.table.name == "checkpoints":  # the files that a run leaves; what it has read shows in its causes
            return pc.field("action").isin(["saved", "removed", "renamed"]) & pc.field("file").is_valid()
        return pc.scalar(True)

    @property
    def clocks(self) -> pc.Expression | None:
        """The rows that may be clock readings. A batch is data whatever its name, and a clock gives no tensor."""
        if self.what == "output":
            return _named_like_a_clock("path") & pc.field("device").is_null()
        if self.what == "state":
            return _named_like_a_clock("key")
        return None


def _named_like_a_clock(column: str) -> pc.Expression:
    return pc.match_substring_regex(pc.field(column).cast("string"), CLOCK_NAMES.pattern)  # it may be read as codes


def aspects() -> list[Aspect]:
    """Within one iteration, causes come before their effects."""
    found = [Aspect(table, compared) for table in TABLES.values() for compared in table.compared]
    return sorted(found, key=lambda aspect: aspect.compared.order)


def clock_readings(tables: Tables, aspect: Aspect, chosen: pc.Expression) -> dict[str, float]:
    """The sum of each, which is enough to tell whether two runs had the same."""
    name, number = ("path", "mean") if aspect.what == "output" else ("key", "after_number")
    sums = tables.totals(aspect.table.name, [name], chosen & aspect.rows & aspect.clocks, sum=(number, "sum"))
    return {getattr(row, name): np.nan_to_num(row.sum or 0) for row in sums}
