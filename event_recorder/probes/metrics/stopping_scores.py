"""The `stopping_scores` table: what `EarlyStopping` was given, and what it made of it."""

from typing import Any

from ignite.handlers import EarlyStopping

from event_recorder.identity import handler_ids
from event_recorder.introspect.ignite.handlers import definition
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.tensors import fetched_number, host_number
from event_recorder.probes.metrics.scores import source_of
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row


def install(patches: Patches) -> None:
    patches.wrap(EarlyStopping, "__call__", _call)


class _Overheard:
    """Stands for the stopper inside Ignite's own `__call__`, which keeps the score in a local variable.

    The score function must not be called twice, and the stopper must not be changed. Nothing else sees this object.
    """

    def __init__(self, stopper: Any, scores: list[object]) -> None:
        vars(self).update(_stopper=stopper, _scores=scores)

    def score_function(self, engine: object) -> object:
        __tracebackhide__ = True
        self._scores.append(self._stopper.score_function(engine))
        return self._scores[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stopper, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._stopper, name, value)


def _call(original: Original, stopper: object, engine: object) -> object:
    __tracebackhide__ = True
    scores: list[object] = []
    had_best = attributes(stopper).get("best_score") is not None
    result = original(_Overheard(stopper, scores), engine)
    _note(stopper, engine, scores, had_best)
    return result


@contained
def _note(stopper: object, engine: object, scores: list[object], had_best: bool) -> None:
    fields = attributes(stopper)
    score = fetched_number(next(iter(scores), None))  # the stopper has compared it
    waited = host_number(fields.get("counter")) or 0
    patience = host_number(fields.get("patience")) or 1
    mode = fields.get("mode")
    row = {
        "stopper": type(stopper).__name__,
        "stopper_id": handler_ids(stopper),
        "score": score,
        "maximises": not (type(mode) is str and mode == "min"),
        "threshold": host_number(fields.get("threshold", fields.get("min_delta"))),
        "waited": int(waited),
        "had_best": had_best,
        "stopped": waited >= patience,
        "score_location": definition(fields.get("score_function")),
    }
    if score is not None:
        row |= source_of(score, engine)
    write_row("stopping_scores", row)
