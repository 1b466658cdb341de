"""Who has joined a run folder.

The ranks of a job join one at a time, and each must know those before it. Reading a thousand manifests a thousand times
would hold training up for minutes, so each rank also adds a line to one file. That file is only a cache.
"""

import json
from typing import NamedTuple

from event_recorder.interrupts import tolerating
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.manifest import UNREADABLE, Manifest


class Member(NamedTuple):
    """What joining needs of a manifest."""

    process: str
    launch: str
    family: str
    attempt: int
    restart: int
    global_rank: int
    world_size: int
    started_ns: int

    @classmethod
    def of(cls, manifest: Manifest) -> "Member":
        return cls(*(getattr(manifest, name) for name in cls._fields))


def members_of(folder: RunFolder) -> list[Member]:
    known: dict[str, Member] = {}
    with tolerating(TypeError, *UNREADABLE):
        lines = json.loads(b"[%b]" % folder.roster.read_bytes().rstrip(b",\n"))
        known = {member.process: member for member in map(Member._make, lines)}
    members = []
    for process in folder.process_names():
        if process in known:
            members.append(known[process])
            continue
        with tolerating(*UNREADABLE):
            members.append(Member.of(Manifest.read(folder.manifest(process))))
    return members


def enrol(folder: RunFolder, manifest: Manifest) -> None:
    """A lone process is left out, as it may yet learn that it is a rank."""
    if manifest.world_size > 1:
        with tolerating(OSError), folder.roster.open("a", newline="\n") as file:
            file.write(json.dumps(Member.of(manifest)) + ",\n")
