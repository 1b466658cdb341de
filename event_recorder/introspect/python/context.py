"""What a run depends on besides its data: the code, and torch's global switches."""

import hashlib
import os
import subprocess
import sys
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from event_recorder.interrupts import tolerating
from event_recorder.introspect.python.frames import is_users, user_frames
from event_recorder.introspect.python.objects import attributes

_MAX_SOURCES = 500
_MAX_CHANGED = 100
_MAX_HASHED_BYTES = 1 << 22
_GIT_SECONDS = 2
#: Without optional locks `status` does not rewrite the index, and without fsmonitor it starts no daemon.
_GIT_STATUS = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch -z -uno --no-renames"
#: In its entries for a changed file and for an unmerged one.
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10}
_VARIABLES = ("PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")


class Repository(NamedTuple):
    #: `commit`, `dirty` and `root`.
    facts: dict[str, object]
    #: A hash of each tracked file that differs from the commit, by its path from the root.
    changed: dict[str, str | None]


def repository() -> Repository:
    """That of the running script. It is empty if there is none, or no git."""
    script = next((frame.f_code.co_filename for frame in user_frames()), "")
    return _repository(os.path.dirname(os.path.abspath(script)) if os.path.isfile(script) else os.path.abspath(""))


@cache
def _repository(folder: str) -> Repository:
    root = next((parent for parent in (Path(folder), *Path(folder).parents) if os.path.exists(parent / ".git")), None)
    if root is None:
        return Repository({}, {})
    entries: list[str] = []
    with tolerating(OSError, subprocess.SubprocessError):
        status = subprocess.run(
            _GIT_STATUS.split(), cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
        entries = os.fsdecode(status.stdout).split("\0")
    commit = next((entry.split()[2] for entry in entries if entry.startswith("# branch.oid ")), "(initial)")
    if commit == "(initial)":
        return Repository({}, {})
    paths = [entry.split(" ", _FIELDS_BEFORE_PATH[entry[0]])[-1] for entry in entries if entry[:2] in ("1 ", "u ")]
    changed = {path: _hash_of(str(root / path)) for path in paths[:_MAX_CHANGED]}
    return Repository({"commit": commit, "dirty": bool(paths), "root": str(root)}, changed)


def source_hashes() -> dict[str, str]:
    """A hash of each of the user's files that has run, by its module's name."""
    running = {str(frame.f_globals.get("__name__")): frame.f_code.co_filename for frame in reversed(user_frames())}
    files = _imported_files(len(sys.modules)) | running
    return {module: digest for module, path in files.items() if is_users(path) and (digest := _hash_of(path))}


@lru_cache(maxsize=1)
def _imported_files(number_of_modules: int) -> dict[str, str]:
    """The argument makes it look again after an import."""
    paths = {name: attributes(module).get("__file__") for name, module in list(sys.modules.items())}
    paths.pop("__mp_main__", None)  # multiprocessing keeps the main module under a second name
    sources = ((name, path) for name, path in paths.items() if type(path) is str and path.endswith(".py"))
    return dict(islice(((name, path) for name, path in sources if is_users(path)), _MAX_SOURCES))


@lru_cache(maxsize=2 * _MAX_SOURCES)
def _hash_of(path: str) -> str | None:
    """Taken once, since the process goes on running the code that it first read."""
    with tolerating(OSError), open(path, "rb") as file:
        return hashlib.sha256(file.read(_MAX_HASHED_BYTES)).hexdigest()[:12]
    return None


def switches() -> dict[str, object]:
    """The global settings that change what a computation gives."""
    found: dict[str, object] = {
        "threads": torch.get_num_threads(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
    }
    with tolerating(RuntimeError):  # from torch 2.9, after the newer way of setting the precision has been used
        found["float32_matmul_precision"] = torch.get_float32_matmul_precision()
        found["cudnn.allow_tf32"] = torch.backends.cudnn.allow_tf32
    return found | {name: os.environ.get(name) for name in _VARIABLES}
