"""The user's line that made each optimizer, scheduler, loader, metric and saver, for a finding to point at."""

from event_recorder.identity import ByIdentity
from event_recorder.introspect.python.frames import user_location

made_at: ByIdentity[str | None] = ByIdentity()


def note_made(result: None, thing: object, /, *args: object, **kwargs: object) -> None:
    """For `Patches.after`, on a class's `__init__`."""
    made_at.put(thing, user_location())
