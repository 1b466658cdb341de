"""Reading only the end of a process's rows, at a cost that does not grow with the run."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, takewhile

import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.schema import STORED
from event_recorder.storage.read.pieces import JournalPiece, Piece
from event_recorder.storage.read.query import Filters
from event_recorder.storage.reader import Reader

#: The journal that is being written may be all but empty, so this leaves two full ones.
_JOURNALS = 3
#: Tables without rows for every step, such as `metrics`, reach further back until they have so many rows.
_FEWEST_ROWS = 256


def since(reader: Reader, journal: float) -> Reader:
    """The rows of this journal and of later ones. Like all readers here, it is a pinned one of one process."""
    return reader.limited_to(
        lambda table: takewhile(lambda piece: piece.journal >= journal, reader.newest_first(table))
    )


def rows_in(reader: Reader, pieces: list[Piece], table: str, filters: Filters = None) -> pa.Table:
    return reader.limited_to(lambda _: pieces).arrow(table, filters=filters)


def open_journal(reader: Reader) -> float:
    """The first journal that can still get rows."""
    (process,) = reader.processes()
    return max(process.journals, default=0 if process.state == "alive" else math.inf)


def drafts(reader: Reader) -> dict[int, int]:
    """By `seq`, the timestamps of the rows whose numbers a living process has yet to fill in."""
    (process,) = reader.processes()
    if process.state != "alive" or not process.journals:
        return {}
    return process.journals[max(process.journals)].drafts


class Tail:
    """The latest rows of one process, kept in memory, so that a look reads only what was written since the last."""

    def __init__(self) -> None:
        #: Each table's complete pieces, newest first.
        self._kept: dict[str, list[Piece]] = {}
        self._seen_until = 0.0

    def look(self, reader: Reader) -> Reader:
        """A reader of the latest journals, and of the latest with training in them, as an evaluation may be long."""

        def latest(table: str) -> set[int]:
            return {piece.journal for piece in islice(reader.newest_first(table), _JOURNALS)}

        recent = latest("events") | latest("backward_calls")
        # A loss is named and scaled by the output that equals it, in the latest steps and at a new incident.
        incidents = takewhile(lambda piece: piece.journal >= self._seen_until, reader.newest_first("incidents"))
        with_losses = recent | latest("tensors") | {piece.journal for piece in incidents}
        self._seen_until = open_journal(reader)
        return reader.limited_to(partial(self._pieces, reader, recent, with_losses))

    def _pieces(self, reader: Reader, recent: set[int], with_losses: set[int], name: str) -> list[Piece]:
        if name == "handlers":
            return []  # an evaluation is known by the handler that ran it, so those of only some would split its series
        table = STORED[name]
        journals = recent if table.is_call else with_losses
        oldest = min(journals, default=math.inf)
        is_dense = table.is_call or table.is_detail or table.sampled
        lacking = 0 if is_dense else _FEWEST_ROWS
        chosen: list[Piece] = []
        candidates = self._newest_first(reader, name)
        for piece in candidates:
            if piece.journal < oldest and lacking <= 0:
                if name == "runs":
                    chosen.append(_unended(reader, [piece, *candidates]))
                break
            if piece.journal in journals or lacking > 0 or name == "runs":
                chosen.append(_loaded(reader, name, piece))
                lacking -= piece.num_rows
        self._kept[name] = [piece for piece in chosen if piece.journal < open_journal(reader)]
        return chosen

    def _newest_first(self, reader: Reader, name: str) -> Iterator[Piece]:
        kept = self._kept.get(name, [])
        new = takewhile(lambda piece: not kept or piece.journal > kept[0].journal, reader.newest_first(name))
        return chain(new, kept)


def _loaded(reader: Reader, name: str, piece: Piece) -> Piece:
    """The piece in memory, without its drafts, whose missing numbers would read as NaN."""
    if isinstance(piece, JournalPiece) and piece.journal < open_journal(reader):
        return piece
    first_seq = pc.field("call_seq" if STORED[name].grouped else "seq")
    is_draft = first_seq.isin(pa.array(drafts(reader), pa.int64()))
    rows = rows_in(reader, [piece], name, ~is_draft)
    return JournalPiece(piece.manifest, piece.path, len(rows), piece.journal, rows)


def _unended(reader: Reader, pieces: list[Piece]) -> Piece:
    """Of the older pieces of `runs`, just the starts of the runs that go on beyond them."""
    rows = rows_in(reader, pieces, "runs")
    latest = rows.group_by(["engine_id", "engine_run"]).aggregate([("seq", "max")])["seq_max"]
    starts = rows.filter(pc.field("seq").isin(latest) & (pc.field("action") == "start"))
    return JournalPiece(pieces[0].manifest, pieces[0].path, len(starts), pieces[0].journal, starts)
