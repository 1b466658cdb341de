"""What a replayed step showed, beside the recorded one."""

import math
from collections.abc import Iterator
from typing import Any

from event_recorder.reports.overview import Summary, titled, traceback_lines
from event_recorder.schema import Row
from event_recorder.storage.saved import Result, SavedIncident
from event_recorder.text import aligned, plural, printable
from event_recorder.trace.layers import layer_table, origin_text
from event_recorder.trace.wording import number
from event_recorder.views.incidents import incidents
from event_recorder.views.outcome import errors
from event_recorder.views.runs import engine_runs
from event_recorder.views.tables import Tables

_MOST_SAMPLES = 8
_WHY_NOT = (
    "The script, its data or the device may have changed, or the step rests on something that was not saved, such as "
    "a variable that a handler sets."
)


def summarise(saved: SavedIncident, recorded: Tables, replayed: Tables, result: Result) -> Summary:
    """As plain values, for `--json`."""
    step: dict[str, Any] = {"engine_id": saved.engine_id, "engine_run": saved.engine_run, "iteration": saved.iteration}
    last_run = next(run for run in reversed(engine_runs(replayed)) if run.engine == saved.engine)
    again: dict[str, Any] = step | {"engine_id": last_run.engine_id, "engine_run": last_run.engine_run}
    passes = replayed.rows("objectives", **again)
    loss = passes[saved.passes - 1].value if 0 < saved.passes <= len(passes) else None
    later_passes = list(zip(passes, recorded.rows("objectives", **step), strict=False))[saved.passes :]
    recorded_error, replayed_error = _error(recorded, step), _error(replayed, again)

    reproduced = _are_identical(loss, saved.scaled_loss)
    if saved.kind == "error":
        reproduced &= all(recorded_error.get(key) == replayed_error.get(key) for key in ("type", "message"))
    elif saved.kind == "non-finite":
        reproduced &= replayed.first("incidents", kind="non-finite", **again) is not None
    origin = replayed.first("nonfinite_origins", **again)
    return {
        "engine": saved.engine,
        "iteration": saved.iteration,
        "kind": saved.kind,
        "recorded_loss": _unscaled(saved.scaled_loss, saved),
        "replayed_loss": _unscaled(loss, saved),
        "reproduced": reproduced,
        "caveat": saved.caveat,
        "later_passes_differ": not all(_are_identical(now.value, then.value) for now, then in later_passes),
        "samples": _samples(saved, result),
        "indices": saved.indices,
        "origin": origin and origin_text(vars(origin)),
        "traceback": traceback_lines([replayed_error | {"fate": "failure"}] if replayed_error else []),
        "layers": layer_table(_layers(replayed, again), whole=False, usual=_ordinary_layers(recorded, saved)),
    }


def _are_identical(a: float | None, b: float | None) -> bool:
    return a == b or (a is not None and b is not None and math.isnan(a) and math.isnan(b))


def _unscaled(loss: float | None, saved: SavedIncident) -> float | None:
    return None if loss is None else loss / saved.scale


def _error(tables: Tables, step: dict[str, int]) -> Row:
    return next((vars(row) for row in errors(tables) if step.items() <= vars(row).items()), {})


def _samples(saved: SavedIncident, result: Result) -> list[Summary]:
    """The worst first. Under batch norm, one sample with a NaN makes every loss NaN, so inputs count before losses."""
    losses: dict[int, float | None] = dict.fromkeys(result.broken)
    losses |= dict(enumerate(result.losses or ()))

    def badness(position: int) -> tuple[bool, bool, float]:
        loss = losses[position] or 0.0
        return position in result.broken, not math.isfinite(loss), loss if math.isfinite(loss) else 0.0

    return [
        {
            "index": result.order and result.order[position],
            "loss": _unscaled(losses[position], saved),
            "position": position,
            "has_nonfinite_input": position in result.broken,
        }
        for position in sorted(losses, key=badness, reverse=True)
    ]


def _layers(tables: Tables, step: dict[str, Any]) -> list[Row]:
    return [vars(row) for row in tables.rows("layers", **step)]


def _ordinary_layers(recorded: Tables, saved: SavedIncident) -> list[Row]:
    """Those of the engine's last inspected step before the incident."""
    odd = {tuple(incident.step.values()) for incident in incidents(recorded)}
    inspected = recorded.totals("layers", ["engine_id", "engine_run", "iteration"])
    steps = [vars(row) for row in inspected if row.engine_id == saved.engine_id]
    limit = (saved.engine_id, saved.engine_run, saved.iteration)
    earlier = [step for step in steps if tuple(step.values()) < limit and tuple(step.values()) not in odd]
    return _layers(recorded, earlier[-1]) if earlier else []


def describe(summary: Summary) -> Iterator[str]:
    yield from ("", printable(_verdict(summary)))
    if summary["reproduced"] and summary["later_passes_differ"]:
        yield "The step's later backward passes differ, as the optimizer that stepped before them has lost its history."
    sections = {
        "Samples, the worst first": _sample_lines(summary),
        "Where it began": [summary["origin"]] if summary["origin"] else [],
        "Traceback": summary["traceback"],
        "Layers, beside those of an ordinary step": summary["layers"],
    }
    yield from titled(sections)


def _verdict(summary: Summary) -> str:
    step = f"iteration {summary['iteration']} of {summary['engine']}"
    recorded, replayed = summary["recorded_loss"], summary["replayed_loss"]
    if not summary["reproduced"]:
        losses = "" if _are_identical(recorded, replayed) else f": its loss was {recorded}, and is now {replayed}"
        return f"Did not reproduce {step}{losses}. {summary['caveat'] or _WHY_NOT}"
    if summary["kind"] == "error":
        return f"Reproduced {step}: it raised the same error."
    if recorded is None:
        return f"Reproduced {step}: its output is NaN again."
    again = "again, to the bit" if math.isfinite(recorded) else "again"
    return f"Reproduced {step}: its loss is {number(recorded)} {again}."


def _sample_lines(summary: Summary) -> list[str]:
    samples = summary["samples"]
    if not samples:
        held = f"The batch holds the indices {', '.join(map(str, summary['indices']))}." if summary["indices"] else ""
        return ["They cannot be ranked, as no loss with a term for each sample was reached.", held]
    place, heading = "index", "index"
    if samples[0]["index"] is None:
        place, heading = "position", "position in the batch"
    rows = [
        [str(sample[place]), number(sample["loss"]), "its input is not finite" if sample["has_nonfinite_input"] else ""]
        for sample in samples[:_MOST_SAMPLES]
    ]
    lines = aligned([[heading, "loss", ""], *rows], right=(0, 1))
    if left_out := len(samples) - len(rows):
        lines.append(f"and {plural(left_out, 'more sample')}, which --json lists")
    return lines
