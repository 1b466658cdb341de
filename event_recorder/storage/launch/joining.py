"""Which run folder and attempt a process belongs to."""

import hashlib
import itertools
import multiprocessing
import os
import platform
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from event_recorder.interrupts import tolerating
from event_recorder.masking import MASK, is_secret, mask_arguments, mask_text
from event_recorder.settings import Settings, TagValue
from event_recorder.storage.files import make_folder
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.launch import launchers
from event_recorder.storage.launch.launchers import ranks
from event_recorder.storage.launch.roster import Member, enrol, members_of
from event_recorder.storage.locks import Lock, boot_id, lock_state, taking_turns
from event_recorder.storage.manifest import UNREADABLE, Manifest
from event_recorder.storage.releases import this_release
from event_recorder.text import file_name
from event_recorder.version import __version__

#: Where a job has no id, how long after the last of its ranks was seen a latecomer still counts as one of them.
_LATECOMER_S = 60


def family_key(block: int | None = None) -> str:
    """The same in a process and its `multiprocessing` children, or in the workers of one torchrun.

    Each `record` block is a launch of its own, except that the ranks of a job share their first, their second, etc.
    """
    if block is not None and ranks().world_size == 1:
        return secrets.token_hex(4)
    # The authkey is random in each interpreter, and inherited under fork, spawn and forkserver.
    return _key(launchers.torchrun_agent() or bytes(multiprocessing.current_process().authkey), block)


def _key(*identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]


def describe_process(settings: Settings, family: str, block: int | None = None) -> Manifest:
    host = socket.gethostname()
    global_rank, local_rank, world_size = ranks()
    job = launchers.job()
    loaded = {name: sys.modules.get(name) for name in ("torch", "ignite", "numpy", "pyarrow")}
    versions = {name: str(getattr(module, "__version__", "")) for name, module in loaded.items() if module}
    return Manifest(
        process=f"{file_name(host)[:40]}-{os.getpid()}-{secrets.token_hex(3)}",
        host=host,
        boot_id=boot_id(),
        pid=os.getpid(),
        launch=family if job is None else _key(job.identity, block),
        family=family,
        restart=launchers.number("TORCHELASTIC_RESTART_COUNT") or 0,
        global_rank=global_rank,
        local_rank=local_rank,
        world_size=world_size,
        name=settings.run or "",
        tags={mask_text(key): _masked_tag(key, value) for key, value in settings.tags.items()},
        command=mask_arguments([str(argument) for argument in sys.argv]),
        versions={"python": platform.python_version(), "event_recorder": __version__, **versions},
        settings=settings.describe(),
        tables=this_release(),
        started_ns=time.time_ns(),
    )


def _masked_tag(key: str, value: TagValue) -> TagValue:
    if value != "" and is_secret(key):
        return MASK
    return mask_text(value) if isinstance(value, str) else value


@contextmanager
def join(root: Path, name: str | None, manifest: Manifest) -> Iterator[tuple[RunFolder, bool]]:
    """Find or make the run folder and set `manifest.attempt`. Also tells whether this process is the first in it.

    Other processes wait until the block has written the manifest.
    """
    with tolerating(FileExistsError):
        os.makedirs(root)
        (root / ".gitignore").write_text("*\n")
    job = launchers.job()
    job_is_unique = job is not None and job.is_unique
    with taking_turns(root / f".joining-{_key(name) if name else manifest.launch}"):
        folder, earlier = _named_folder(root / name) if name else _folder_of_launch(root, manifest, job_is_unique)
        latest = _latest_attempt(earlier)
        joins = _belongs(manifest, latest, job_is_unique)
        number = latest[0].attempt if latest else -1
        manifest.attempt = number if joins else number + 1
        enrol(folder, manifest)
        yield folder, not joins


def _named_folder(path: Path) -> tuple[RunFolder, list[Member]]:
    make_folder(path)
    return RunFolder(path), members_of(RunFolder(path))


def _folder_of_launch(root: Path, new: Manifest, job_is_unique: bool) -> tuple[RunFolder, list[Member]]:
    """The folder of the process's family, else one of its job that lacks its rank, else a new one."""
    paths = sorted(path for path in root.iterdir() if path.name.endswith((f"-{new.launch}", f"-{new.family}")))
    # The ranks of a job with an id take its folders in order; one without an id can only belong in the newest.
    candidates = [_named_folder(path) for path in (paths if job_is_unique else paths[-4:][::-1])]
    for folder, members in candidates:
        if any(member.family == new.family for member in members):
            return folder, members

    if multiprocessing.parent_process() is not None and not job_is_unique:
        new.launch = new.family  # ranks that a script has spawned have no launcher: their family is their job
    else:
        for folder, members in candidates:
            latest = _latest_attempt(members)
            if _belongs(new, latest, job_is_unique) and (job_is_unique or _was_seen_lately(folder, latest)):
                return folder, members
    return RunFolder(next(path for path in _new_names(root, new.launch) if make_folder(path))), []


def _new_names(root: Path, key: str) -> Iterator[Path]:
    script = Path(str(sys.argv[0]) if sys.argv else "")
    stem = script.parent.name if script.stem == "__main__" else script.stem
    stem = file_name(stem).strip("-_")[:100] or "python"
    for seconds in itertools.count(int(time.time())):
        yield root / f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(seconds))}-{stem}-{key}"


def _latest_attempt(members: list[Member]) -> list[Member]:
    latest = max((member.attempt for member in members), default=0)
    return [member for member in members if member.attempt == latest]


def _belongs(new: Manifest, attempt: list[Member], job_is_unique: bool) -> bool:
    relatives = [other for other in attempt if other.family == new.family]
    if relatives:
        return relatives[0].restart == new.restart
    # Another rank of the same job finds its place free; a new job finds it taken.
    peers = [other for other in attempt if other.world_size == new.world_size > 1]
    is_free = all(other.global_rank != new.global_rank for other in peers)
    return is_free and (any(other.launch == new.launch for other in attempt) if job_is_unique else bool(peers))


def _was_seen_lately(folder: RunFolder, members: list[Member]) -> bool:
    lately_ns = time.time_ns() - _LATECOMER_S * 10**9
    if any(member.started_ns > lately_ns for member in members):
        return True
    for member in members:
        with tolerating(*UNREADABLE):
            if Manifest.read(folder.manifest(member.process)).ended_ns > lately_ns:
                return True
        if lock_state(folder.lock(member.process)) is Lock.HELD:
            return True
    return False
