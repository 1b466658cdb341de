"""Which value of an engine's state a saver's score is."""

from collections.abc import Iterator
from itertools import islice

from ignite.engine.engine import Engine

from event_recorder.identity import engine_ids, is_a
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.python.values import MAX_LEAVES, leaves
from event_recorder.introspect.torch.tensors import fetched_number
from event_recorder.probes.engines import known_engines
from event_recorder.schema import Row

_MAX_ENGINES = 16


def source_of(score: float, engine: object) -> Row:
    """The saver's own engine is looked at first, and all metrics before any output. Empty if nothing equals it."""
    engines = [each for each in (engine, *reversed(known_engines())) if is_a(each, Engine)][:_MAX_ENGINES]
    for values_of in (_metrics, _outputs):
        for each in engines:
            for key, value in values_of(attributes(attributes(each).get("state"))):
                if (number := fetched_number(value)) is not None and abs(number) == abs(score):
                    return {"score_source": key, "score_negated": number != score, "score_engine_id": engine_ids(each)}
    return {}


def _metrics(state: dict[str, object]) -> Iterator[tuple[str, object]]:
    metrics = state.get("metrics")
    items = islice(dict.items(metrics), MAX_LEAVES) if is_a(metrics, dict) else ()
    return ((f"metrics.{name}", value) for name, value in items if type(name) is str)


def _outputs(state: dict[str, object]) -> Iterator[tuple[str, object]]:
    return ((f"output.{path}".rstrip("."), value) for path, value in leaves(state.get("output")))
