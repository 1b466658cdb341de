"""Which checkpoints a run left behind."""

from typing import Any

import pandas as pd

from event_recorder.storage.reader import Reader

_COLUMNS = ["file", "folder", "saver", "score", "score_name", "epoch", "iteration", "holds", "weights", "global_rank"]


def kept_checkpoints(recording: Reader) -> pd.DataFrame:
    """A row for each file that was saved and not removed again, oldest first.

    `epoch` and `iteration` are the outermost engine's, and null for a file that was saved outside any run.
    """
    rows = recording.pinned().table("checkpoints").sort_values("timestamp", kind="stable")
    rows = rows[rows.file.notna()].fillna({"folder": "", "old_folder": ""})
    #: The row that saved each remaining file, by folder and name.
    kept: dict[tuple[str, str], Any] = {}
    for row in rows.itertuples():
        if row.action in ("saved", "removed", "overwriting"):
            kept.pop((row.folder, row.file), None)
        if row.action == "saved":
            kept[row.folder, row.file] = row
        elif row.action == "renamed" and (old := (row.old_folder or row.folder, row.old_file)) in kept:
            kept[row.folder, row.file] = kept.pop(old)

    chosen = rows.loc[[row.Index for row in kept.values()]]
    chosen = chosen.assign(folder=[folder for folder, _ in kept], file=[file for _, file in kept])
    chosen = chosen.assign(epoch=chosen.root_epoch, iteration=chosen.root_iteration)
    return chosen[_COLUMNS].reset_index(drop=True)
