"""Reading a run folder, with neither torch nor Ignite."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import pyarrow as pa

from event_recorder.errors import RecordingError, RecordingWarning
from event_recorder.settings import environment, parse_directory
from event_recorder.storage.folder import Listing, RunFolder
from event_recorder.storage.manifest import UNREADABLE, Manifest
from event_recorder.storage.read.pieces import DAMAGE, Piece
from event_recorder.storage.read.processes import Process
from event_recorder.storage.read.query import Filters, Query, in_parallel, schema_of
from event_recorder.storage.read.snapshot import Snapshot
from event_recorder.text import plural

Attempt = int | Literal["latest", "all"]

#: Bounds the work that a damaged manifest can cause.
_MOST_RANKS = 1 << 20
#: Opening a run looks for damage in the journals of this many processes. The others wait until they are read.
_CHECKED_ON_OPENING = 8
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def list_runs(path: str | os.PathLike[str] | None) -> list[Path]:
    """The run folders at or in `path`, newest first. With None, those where the variables would record."""
    root = parse_directory(environment().folder_of_runs if path is None else path)
    if not root.exists():
        raise RecordingError(f"{root} does not exist; record a run with IGNITE_DEV_DEBUG=1, or give its folder")
    if not root.is_dir():
        raise RecordingError(f"{root} is a file, not a recording's folder")
    if RunFolder(root).process_names():
        return [root]
    runs = list(filter(_is_run, root.iterdir()))
    if not runs:
        raise RecordingError(f"{root} is not a recording, and holds none: there is no manifest")
    return sorted(runs, key=_started, reverse=True) if len(runs) > 1 else runs


def _is_run(path: Path) -> bool:
    try:
        return bool(RunFolder(path).process_names())
    except OSError:  # such as `lost+found`, or another user's run
        return False


def _started(run: Path) -> int:
    """When the latest process began. File times would not survive copying."""
    times = []
    for path in RunFolder(run).manifests():
        try:
            times.append(Manifest.read(path).started_ns)
        except (RecordingError, *UNREADABLE):
            times.append(path.stat().st_mtime_ns)
    return max(times, default=0)


def to_pandas(rows: pa.Table) -> pd.DataFrame:
    return rows.to_pandas(types_mapper=_NULLABLE.get)


class Reader:
    """The rows of one run. A finished run is looked at once; a live one afresh at every call."""

    def __init__(self, path: Path, attempt: Attempt = "latest") -> None:
        self.folder = RunFolder(path)
        self.attempt = attempt
        #: Wraps the pieces of a long read, to show progress.
        self.progress: Callable[[Sequence[Piece], str], Iterable[Piece]] = lambda pieces, _: pieces
        #: The processes that have stopped, by their manifest's path.
        self._stopped: dict[Path, Process] = {}
        self._pinned: tuple[list[Process], Snapshot] | None = None
        #: The reader of all processes, where this one has only some.
        self._whole: Reader | None = None
        self._damage: dict[str, None] = {}
        #: Gives the pieces to read of a table, where those are not all.
        self._choose: Callable[[str], list[Piece]] | None = None

    def pinned(self, keep: Callable[[Manifest], bool] = lambda _: True) -> "Reader":
        """A reader of some or all processes as they are now, so that several reads of a live run agree."""
        processes, snapshot = self._now(keep)
        snapshot.read_journals([process for process in processes if process.state == "alive"])
        return self._pinned_to(processes, snapshot)

    def _pinned_to(self, processes: list[Process], snapshot: Snapshot) -> "Reader":
        reader = copy(self)
        reader._pinned = (processes, snapshot)
        reader._whole = self._whole or self
        return reader

    def newest_first(self, name: str) -> Iterator[Piece]:
        """A table's pieces, for a pinned reader of one process."""
        (process,), snapshot = self._now()
        return snapshot.newest_first(name, process)

    def limited_to(self, choose: Callable[[str], Iterable[Piece]]) -> "Reader":
        """A copy of such a reader that sees only the pieces of each table that `choose` gives, newest first."""
        reader = copy(self)
        reader._choose = cache(lambda name: list(choose(name))[::-1])
        return reader

    def _pieces(self, name: str) -> tuple[list[Piece], Snapshot]:
        processes, snapshot = self._now()
        if self._choose is not None:
            return self._choose(name), snapshot
        return [piece for process in processes for piece in snapshot.pieces(name, process)], snapshot

    def _now(self, keep: Callable[[Manifest], bool] = lambda _: True) -> tuple[list[Process], Snapshot]:
        processes = [process for process in self.processes() if keep(process.manifest)]
        return processes, self._pinned[1] if self._pinned else Snapshot(self.folder, processes, self._report)

    def processes(self) -> list[Process]:
        if self._pinned is not None:
            return self._pinned[0]
        manifests = {path: self._manifest(path) for path in self.folder.manifests()}
        attempts = sorted({manifest.attempt for manifest in manifests.values()})
        if not attempts:
            raise RecordingError(f"{self.folder.path} is not a recording: there is no manifest")
        if self.attempt not in ("latest", "all", *attempts):
            raise RecordingError(f"{self.folder.path} has no attempt {self.attempt}; it has {attempts}")
        wanted = {"latest": attempts[-1:], "all": attempts}.get(str(self.attempt), [self.attempt])
        listing = Listing(self.folder)
        return [self._process(path, each, listing) for path, each in manifests.items() if each.attempt in wanted]

    def each_process(self) -> list["Reader"]:
        """A pinned reader for each process, in order of rank."""
        now = self.pinned()
        processes, snapshot = now._now()
        return [now._pinned_to([process], snapshot) for process in sorted(processes, key=rank_order)]

    @property
    def manifests(self) -> list[Manifest]:
        return [process.manifest for process in self.processes()]

    @property
    def channels(self) -> frozenset[str]:
        """The channels that were recorded."""
        return frozenset(name for manifest in self.manifests for name in manifest.settings.get("channels", ["events"]))

    def missing_ranks(self) -> list[int]:
        """The ranks of the job that left no recording: they never started an engine, or wrote elsewhere."""
        return ranks_missing_from((self._whole or self).manifests)

    def could_have(self, table: str, column: str | None = None) -> bool:
        """Whether the release that made the recording knew of this table, or of this column of it."""
        return all(manifest.knows(table, column) for manifest in self.manifests)

    def _manifest(self, path: Path) -> Manifest:
        if path in self._stopped:
            return self._stopped[path].manifest
        try:
            return Manifest.read(path)
        except UNREADABLE as error:
            self._report(f"{path} is damaged, so that process's settings are unknown: {error}")
            return Manifest(process=path.stem.removeprefix("manifest-"))

    def _process(self, path: Path, manifest: Manifest, listing: Listing) -> Process:
        if path in self._stopped:
            return self._stopped[path]
        process = Process(self.folder, manifest, listing)
        if process.state != "alive":
            self._stopped[path] = process
        return process

    def _report(self, damage: str) -> None:
        if damage not in self._damage:
            self._damage[damage] = None
            warnings.warn(damage, RecordingWarning, stacklevel=2)

    def warn_of_gaps(self) -> None:
        """Also finds out whether this release can read the run at all."""
        processes, snapshot = self._now()
        snapshot.read_journals(processes[:_CHECKED_ON_OPENING])
        for gap in _stated_gaps(processes):
            warnings.warn(f"{self.folder.path}: {gap}", RecordingWarning, stacklevel=3)

    def gaps(self) -> list[str]:
        """What is known to be missing, a sentence each. Damage to a part shows once the part has been read."""
        processes, snapshot = self._now()
        snapshot.read_journals(processes)
        return [*_stated_gaps(processes), *self._damage]

    def row_count(self, name: str) -> int:
        """From the parts' footers, without reading any rows."""
        pieces, _ = self._pieces(name)
        return sum(piece.num_rows for piece in pieces)

    def chunks(
        self, name: str, columns: Sequence[str] | None = None, filters: Filters = None, coded: Collection[str] = ()
    ) -> Iterator[pa.Table]:
        """A table, one piece at a time. A call that outlasted its journal comes with the piece in which it ended."""
        query = Query(name, columns, filters, coded)
        pieces, snapshot = self._pieces(name)

        def read(piece: Piece) -> tuple[Piece, Any]:
            try:
                return piece, query(piece)
            except DAMAGE as error:
                return piece, error

        mapped = in_parallel if len(pieces) > 1 else map
        for piece, result in mapped(read, self.progress(pieces, name)):
            if isinstance(result, Exception):
                snapshot.report_damage(piece.path, result)
            else:
                yield result

    def in_order(self, name: str, columns: Sequence[str] | None = None, filters: Filters = None) -> Iterator[pa.Table]:
        """As `chunks`, in order of `seq`, for a pinned reader of one process. `columns` must include `seq`."""
        bounds = []
        highest = -1
        #: Calls that ended in a later piece than the one in which they began.
        late: list[int] = []
        for chunk in self.chunks(name, ["seq"], filters):
            seq = chunk["seq"].to_numpy()
            late += seq[seq < highest].tolist()
            bounds.append((highest, seq.max(initial=highest)))
            highest = seq.max(initial=highest)
        carried = self.arrow(name, columns, [("seq", "in", late)]) if late else None
        for chunk, (low, high) in zip(self.chunks(name, columns, filters), bounds, strict=False):
            both = chunk if carried is None else pa.concat_tables([chunk, carried])
            seq = both["seq"].to_numpy()
            rows = both.filter((seq > low) & (seq <= high))
            if rows.num_rows:
                yield _in_order(rows)

    def arrow(self, name: str, columns: Sequence[str] | None = None, filters: Filters = None) -> pa.Table:
        """A whole table, ordered by process and `seq`."""
        wanted = list(dict.fromkeys(columns or schema_of(name).names))
        needed = list(dict.fromkeys([*wanted, "process", "seq"]))
        by_process: dict[str, list[pa.Table]] = {}
        for chunk in self.chunks(name, needed, filters):
            if chunk.num_rows:
                kept = chunk if "process" in wanted else chunk.drop_columns("process")
                by_process.setdefault(chunk["process"][0].as_py(), []).append(kept)
        ordered = [_in_order(pa.concat_tables(by_process[process])).select(wanted) for process in sorted(by_process)]
        return pa.concat_tables(ordered) if ordered else schema_of(name).empty_table().select(wanted)

    def table(self, name: str, columns: Sequence[str] | None = None, filters: Filters = None) -> pd.DataFrame:
        """Reads only the columns and parts that it needs. `filters` is as in `pandas.read_parquet`."""
        return to_pandas(self.arrow(name, columns, filters))


def ranks_missing_from(manifests: list[Manifest]) -> list[int]:
    world_size = min(max((manifest.world_size for manifest in manifests), default=1), _MOST_RANKS)
    if world_size == 1:
        return []
    return sorted(set(range(world_size)) - {manifest.global_rank for manifest in manifests})


def rank_order(process: Process) -> tuple[int, int, int]:
    return process.manifest.attempt, process.manifest.global_rank, process.manifest.started_ns


def _stated_gaps(processes: list[Process]) -> Iterator[str]:
    for manifest in (process.manifest for process in processes):
        who = f"rank {manifest.global_rank}: " if manifest.world_size > 1 else ""
        if manifest.incomplete:
            yield f"{who}incomplete: {manifest.incomplete}"
        if dropped := manifest.dropped:
            yield (
                f"{who}{plural(dropped.get('rows', 0), 'row')} from iteration {dropped.get('first_iteration')} to "
                f"{dropped.get('last_iteration')} were dropped to stay within IGNITE_DEV_DEBUG_MAX_SIZE"
            )


def _in_order(rows: pa.Table) -> pa.Table:
    seq = rows["seq"].to_numpy()
    return rows if (seq[1:] > seq[:-1]).all() else rows.take(seq.argsort(kind="stable"))
