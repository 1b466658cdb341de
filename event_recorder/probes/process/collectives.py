"""The `setup_collectives` table. A rank that waits for ever before its first run would otherwise leave no trace."""

import os
from functools import partial
from typing import Any

import ignite.distributed.utils
import torch.distributed

from event_recorder.introspect.python.frames import user_location
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.stream import Site

#: The collectives that a script calls while it sets up. `torch.compile` traces none of them.
_COLLECTIVES = ("barrier", "broadcast_object_list", "all_gather_object")
#: The processes, of this one and its ancestors, that have begun a run.
_started: set[int] = set()


def install(patches: Patches) -> None:
    if torch.distributed.is_available():
        # Ignite's first question about the job, such as the rank that `DiskSaver` asks for, is a collective.
        patches.wrap(ignite.distributed.utils, "sync", _wrapper("idist.sync"))
        for name in _COLLECTIVES:
            patches.wrap(torch.distributed, name, _wrapper(name))
    patches.on_undo(_started.clear)


def end_setup() -> None:
    _started.add(os.getpid())


def _wrapper(name: str) -> Original:
    def collective(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        site = _site(name)
        if site is None:
            return original(*args, **kwargs)
        return local.lane.call(site.id, partial(original, *args, **kwargs), ())

    return collective


@contained
def _site(name: str) -> Site | None:
    if os.getpid() in _started or not torch.distributed.is_initialized() or torch.distributed.get_world_size() < 2:
        return None
    active.start_writing()
    return Site("setup_collectives", {"call": name, "location": user_location()})
