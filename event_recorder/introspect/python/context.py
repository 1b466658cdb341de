"""What a run depends on besides its data: the code, and torch's global switches."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

import torch

from event_recorder.interrupts import tolerating
from event_recorder.introspect.python.frames import is_users, user_frames
from event_recorder.introspect.python.objects import attributes

_MAX_SOURCES = 500
_GIT_SECONDS = 2
#: Without optional locks `status` does not rewrite the index, and without fsmonitor it starts no daemon.
_GIT_STATUS = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch --untracked-files=no"
_VARIABLES = ("PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")


def git_state() -> dict[str, object]:
    """`commit` and `dirty` for the repository of the running script. Empty if there is none, or no git."""
    script = next((frame.f_code.co_filename for frame in user_frames()), "")
    return _git_state(os.path.dirname(os.path.abspath(script)) if os.path.isfile(script) else os.curdir)


@cache
def _git_state(folder: str) -> dict[str, object]:
    place = Path(folder).absolute()
    if not any(os.path.exists(parent / ".git") for parent in (place, *place.parents)):
        return {}
    lines: list[bytes] = []
    with tolerating(OSError, subprocess.SubprocessError):
        status = subprocess.run(
            _GIT_STATUS.split(), cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
        lines = status.stdout.splitlines()
    commit = next((line.split()[2].decode() for line in lines if line.startswith(b"# branch.oid ")), None)
    return {} if commit is None else {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}


def source_hashes() -> dict[str, str]:
    """A hash of each of the user's files that has run, by its module's name."""
    running = {str(frame.f_globals.get("__name__")): frame.f_code.co_filename for frame in reversed(user_frames())}
    files = _imported_files(len(sys.modules)) | running
    return {module: digest for module, path in files.items() if is_users(path) and (digest := _hash_of(path))}


@lru_cache(maxsize=1)
def _imported_files(number_of_modules: int) -> dict[str, str]:
    """The argument makes it look again after an import."""

    def each() -> Iterator[tuple[str, str]]:
        for name, module in list(sys.modules.items()):
            path = attributes(module).get("__file__")
            # multiprocessing keeps the main module under a second name.
            if type(path) is str and path.endswith(".py") and name != "__mp_main__" and is_users(path):
                yield name, path

    return dict(islice(each(), _MAX_SOURCES))


@lru_cache(maxsize=2 * _MAX_SOURCES)
def _hash_of(path: str) -> str | None:
    """Taken once, since the process goes on running the code that it first read."""
    with tolerating(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]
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
