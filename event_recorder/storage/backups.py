"""Files as they were before a replay. The script's processes note them, and the command puts them back."""

import json
import shutil
import uuid
from pathlib import Path


class Backups:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._list = folder / "backups.jsonl"

    def keep(self, path: Path) -> None:
        self._note(path, str(shutil.copy2(path, self._folder / uuid.uuid4().hex, follow_symlinks=False)))

    def note_new(self, path: Path) -> None:
        self._note(path, None)

    def _note(self, path: Path, copy: str | None) -> None:
        with self._list.open("a") as file:
            print(json.dumps([str(path), copy]), file=file)

    def put_back(self) -> None:
        """From the last to the first, so that a file's earliest state wins."""
        lines = self._list.read_text().splitlines() if self._list.exists() else []
        for name, copy in map(json.loads, reversed(lines)):
            path = Path(name)
            # An ordinary file is written in place, as another process may have it open.
            if copy is None or path.is_symlink() or Path(copy).is_symlink():
                path.unlink(missing_ok=True)
            if copy is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path, follow_symlinks=False)
