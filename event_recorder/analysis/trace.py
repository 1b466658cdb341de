"""The trace of a recording, from the renderer that also prints it live."""

import heapq
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import pyarrow as pa

from event_recorder.selection import Handlers
from event_recorder.storage.reader import Reader
from event_recorder.trace import Renderer, Row
from event_recorder.trace.lines import RENDERERS


def trace(
    recording: Reader, *, fold: bool = True, only: Handlers | None = None, most_steps: int | None = None
) -> Iterator[str]:
    """Lines as they are ready, so that the beginning of a long run costs no more than that of a short one."""
    processes = recording.each_process()
    for reader in processes:
        if len(processes) > 1:
            yield f"== rank {reader.manifests[0].global_rank}, process {reader.manifests[0].process}"
        lines: list[str] = []
        renderer = Renderer(lines.append, fold=fold, only=only)
        rows = heapq.merge(*(_rows(reader, table, only) for table in RENDERERS), key=itemgetter("seq"))
        steps = 0
        for (table, _), together in groupby(rows, itemgetter("table", "timestamp")):
            steps += table == "steps"
            if most_steps is not None and steps > most_steps:
                break
            for group in ([row] for row in together) if table in _SINGLE else [list(together)]:
                renderer.feed(table, group)
            yield from lines
            lines.clear()
        renderer.flush()
        yield from lines


#: Tables whose rows stand alone even if a coarse clock gives two the same time.
_SINGLE = ("events", "handlers", "steps", "dataloader_calls", "backward_calls", "runs")


def _rows(reader: Reader, table: str, only: Handlers | None) -> Iterator[Row]:
    filters = None
    ranges = [pattern.iterations for pattern in only.patterns] if only and table != "accesses" else [None]
    if None not in ranges:
        first, last = min(r.first for r in ranges if r), max(r.last for r in ranges if r)
        filters = [("root_iteration", ">=", first), ("root_iteration", "<=", last)]
    for part in reader.in_order(table, None, filters):
        part = part.set_column(part.column_names.index("timestamp"), "timestamp", part["timestamp"].cast(pa.int64()))
        for batch in part.drop_columns(["process", "attempt", "global_rank", "local_rank"]).to_batches(1024):
            for row in batch.to_pylist():
                row["table"] = table
                yield row
