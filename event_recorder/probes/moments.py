"""The moments of a run, and who is to be called at each. `hooks.Probe` says what they mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from event_recorder.identity import callable_name
from event_recorder.runtime.faults import report

Subscribers = Sequence[Callable[..., None]]


@dataclass(slots=True)
class Moments:
    run_started: Subscribers = ()
    epoch_started: Subscribers = ()
    before_step: Subscribers = ()
    before_backward: Subscribers = ()
    after_backward: Subscribers = ()
    before_optimizer_step: Subscribers = ()
    after_optimizer_step: Subscribers = ()
    after_step: Subscribers = ()
    step_failed: Subscribers = ()
    fetch_failed: Subscribers = ()
    incident: Subscribers = ()
    epoch_ended: Subscribers = ()
    run_completed: Subscribers = ()
    run_ended: Subscribers = ()


def announce(subscribers: Subscribers, *arguments: object) -> None:
    """One probe's failure reaches neither training nor the other probes."""
    for subscriber in subscribers:
        try:
            subscriber(*arguments)
        except Exception as error:
            report(callable_name(subscriber), error)
