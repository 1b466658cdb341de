"""The debugging aids that a recording's settings ask for."""

from event_recorder.live.fake_data import FakeData
from event_recorder.live.interventions import Interventions
from event_recorder.live.progress import Progress
from event_recorder.live.replay import Replay
from event_recorder.live.saving import SaveIterations, keeper_for
from event_recorder.live.torch_tools import Anomaly, Profile
from event_recorder.probes.hooks import Observer, register
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.session import Session
from event_recorder.selection import Ranges


def observers_for(session: Session, patches: Patches) -> list[Observer]:
    settings = session.settings
    observers: list[Observer] = []
    if settings.printing is not None and settings.printing.progress_every is not None:
        observers.append(Progress(session, settings.printing.progress_every))
    if settings.dump_before or settings.dump_after or settings.skip or settings.stop_after:
        observers.append(Interventions(session))
    if isinstance(settings.save, Ranges):
        observers.append(SaveIterations(session, settings.save))
    elif settings.save is not None:
        register(patches, keeper_for(session, settings.save), first=True)
    if settings.replay is not None:
        observers.append(Replay(session, settings.replay, patches))
    if settings.anomaly is not None:
        observers.append(Anomaly(settings.anomaly))
    if settings.profile is not None:
        observers.append(Profile(session, settings.profile))
    if settings.fake_data:
        observers.append(FakeData())
    return observers
