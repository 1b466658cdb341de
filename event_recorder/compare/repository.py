"""Which tracked files differ between two runs."""

import hashlib
import os
import re
import subprocess
from typing import NamedTuple

from event_recorder.views.settings import Facts, Subject

_GIT_SECONDS = 10
#: As the recorder hashes a file.
_HASHED_BYTES = 1 << 22
_HASH_DIGITS = 12


class Checkout(NamedTuple):
    """What a run recorded of its repository. A recording may come from anyone, so none of it is trusted."""

    root: str
    commit: str
    dirty: bool
    #: A hash of each tracked file that differs from the commit; None for one that was deleted.
    changed: dict[str, str | None]

    @classmethod
    def of(cls, facts: Facts) -> "Checkout | None":
        git = facts.get(Subject("code", "git"), {})
        commit = git.get("commit") or ""
        if not re.fullmatch(r"[0-9a-f]{40,64}", commit):
            return None
        return cls(git.get("root") or "", commit, git.get("dirty") == "True", facts.get(Subject("code", "file"), {}))

    def __str__(self) -> str:
        return f"{self.commit[:8]} with changes" if self.dirty else self.commit[:8]


def differing_files(a: Checkout, b: Checkout) -> list[str] | None:
    """None if that cannot be told: an older release made a recording, or the commits are not at hand."""
    if not (a.root and b.root):
        return [] if a.commit == b.commit else None
    candidates = a.changed.keys() | b.changed.keys()
    if a.commit == b.commit:
        return sorted(path for path in candidates if a.changed.get(path, "") != b.changed.get(path, ""))
    for root in dict.fromkeys([a.root, b.root]):
        listed = _git(root, "diff-tree", "-r", "--name-only", "--no-renames", "-z", a.commit, b.commit)
        if listed is not None:
            committed = set(os.fsdecode(listed).split("\0")) - {""}
            # A change that one run had in its working tree may have been committed before the other.
            same = {path for path in candidates if _hash(root, a, path) == _hash(root, b, path)}
            return sorted((committed | candidates) - same)
    return None


def _hash(root: str, checkout: Checkout, path: str) -> str | None:
    if path in checkout.changed:
        return checkout.changed[path]
    content = _git(root, "cat-file", "blob", f"{checkout.commit}:{path}")
    return None if content is None else hashlib.sha256(content[:_HASHED_BYTES]).hexdigest()[:_HASH_DIGITS]


def _git(root: str, *arguments: str) -> bytes | None:
    """These commands read objects and run no hook or filter. Nothing is fetched, and no network share is opened."""
    if not os.path.isabs(root) or re.match(r"[/\\]{2}", root):
        return None
    environment = os.environ | {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
    try:
        done = subprocess.run(
            ["git", "-C", root, "-c", "core.fsmonitor=false", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return done.stdout
