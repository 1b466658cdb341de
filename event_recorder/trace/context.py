"""What earlier rows have told of the handlers and models that later lines name."""

from collections.abc import Collection, Hashable, Sequence
from typing import TypeVar

from event_recorder.schema import ENGINE_KEYS, Row
from event_recorder.selection import Ranges
from event_recorder.trace.wording import parameter_labels

Rows = Sequence[Row]
#: An `engine_id`, `engine_run` and `iteration`.
Step = tuple[int, int, int]
K = TypeVar("K")
V = TypeVar("V")

#: The tables that a `Context` learns from. They are small, and a trace of some iterations reads them whole.
CONTEXT_TABLES = ("accesses", "parameters")
#: Ignite's schedulers all touch `param_history`, which tells nothing.
_DULL_KEYS = ENGINE_KEYS | {"param_history"}
_MOST_REMEMBERED = 4096


def remember(known: dict[K, V], key: K, value: V, most: int = _MOST_REMEMBERED) -> None:
    """Set a key, and forget the oldest once there are too many."""
    known[key] = value
    if len(known) > most:
        del known[next(iter(known))]


class Context:
    def __init__(self, *, fold: bool, inspected: Ranges | None, incidents: Collection[Step]) -> None:
        self.abridges = fold
        self._inspected = inspected
        self._incidents = incidents
        self._told: dict[Hashable, None] = {}
        self._reads: dict[int, dict[str, None]] = {}
        self._models: dict[str, None] = {}
        self._optimized: dict[int, dict[str, None]] = {}

    def learn(self, table: str, rows: Rows) -> None:
        for row in rows:
            if table == "accesses" and row["access"] == "read" and row["key"] not in _DULL_KEYS:
                read = {f"{row['target_engine']}.{row['key']}": None}
                remember(self._reads, row["handler_id"], self._reads.get(row["handler_id"], {}) | read)
            elif table == "parameters" and row.get("model"):
                remember(self._models, row["model"], None)
                if (optimizer := row.get("optimizer_id")) is not None:
                    remember(self._optimized, optimizer, self._optimized.get(optimizer, {}) | {row["model"]: None})

    def is_incident(self, row: Row) -> bool:
        return (row["engine_id"], row["engine_run"], row["iteration"]) in self._incidents

    def is_first(self, row: Row, look: Hashable) -> bool:
        """Whether the row's engine has shown nothing with this look before."""
        key = row["engine_id"], hash(look)
        is_new = key not in self._told
        remember(self._told, key, None)
        return is_new

    def is_news(self, row: Row, look: Hashable) -> bool:
        """Whether to show what an inspected step holds: a folded trace does so once, or where it was asked for."""
        was_asked_for = self._inspected is not None and row["root_iteration"] in self._inspected
        return self.is_first(row, look) or was_asked_for or not self.abridges

    def reads(self, row: Row) -> list[str]:
        """A handler's inferred reads. Beside a key of the metrics, the metrics as a whole go without saying."""
        keys = self._reads.get(row["handler_id"], {})
        return [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]

    def optimizer(self, row: Row) -> str:
        """`Adam`, or `Adam (G)` in a run with several optimizers and models."""
        models = self._optimized.get(row["optimizer_id"])
        if models and len(self._optimized) > 1 and len(self._models) > 1:
            return f"{row['optimizer']} ({', '.join(models)})"
        return str(row["optimizer"])

    def parameters(self, rows: Rows) -> list[str]:
        """A label for each row's parameter: with its model, if there are several."""
        for row in rows:
            if row.get("model"):
                remember(self._models, row["model"], None)
        names = [(row.get("model"), row["parameter"]) for row in rows]
        return parameter_labels(names, with_model=len(self._models) > 1)
