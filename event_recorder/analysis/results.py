"""What one run came to, and what it was run with. It reads little, since a sweep may have hundreds."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.analysis.curves import SCALAR_OUTPUT
from event_recorder.storage.reader import Reader

Setting = str | int | float | bool

_OUTERMOST = pc.field("parent_seq").is_null()
#: One batch's loss is too noisy to rank runs by, so the final loss is a mean over this share of the steps.
_FINAL_SHARE = 0.1
LARGEST_GIVEN_SEED = 2**40
_MOST_NAMESAKES = 8
_HASH_DIGITS = 7
_OPTION = re.compile(r"--?[A-Za-z]")


@dataclass
class Result:
    """The numbers are those of the last training, in the first process that has steps."""

    outcome: str
    iterations: int | None = None
    loss: float | None = None
    #: The last value of each, by engine and name.
    metrics: dict[tuple[str, str], float | None] = field(default_factory=dict)
    step_s: float | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    #: The script, and its options under their own names, such as `--lr`.
    arguments: dict[str, Setting] = field(default_factory=dict)


def outcome_of(reader: Reader) -> str:
    """`running`, `killed`, `failed`, `unfinished`, `no run`, or how the last outermost run ended."""
    states = [process.state for process in reader.processes()]
    runs = reader.arrow("runs", ["timestamp", "action"], _OUTERMOST).sort_by("timestamp")
    last: str = runs["action"][-1].as_py() if len(runs) else "no run"
    if "alive" in states:
        return "running"
    if "dead" in states and (last == "start" or len(states) > 1):
        return "killed"
    if last == "raised" or any(manifest.ended == "exception" for manifest in reader.manifests):
        return "failed"
    return "unfinished" if last == "start" else last


def result_of(reader: Reader) -> Result:
    """For a pinned reader."""
    processes = reader.each_process()
    main = processes[0]
    if len(processes) > 1:
        main = next((process for process in processes if process.row_count("steps")), main)
    result = Result(outcome_of(reader), arguments=dict(_arguments(main.manifests[0].command)))
    result.settings["processes"] = len(processes)
    result.metrics = _last_metrics(main)

    updates = main.arrow("optimizer_steps", ["engine_id", "engine_run", "optimizer", "lr"], [("group", "==", 0)])
    updates = updates.drop_null()
    # Where nothing was trained, the last run of an outermost engine stands in.
    latest = updates if len(updates) else main.arrow("steps", ["engine_id", "engine_run"], _OUTERMOST).drop_null()
    if len(latest):
        training = (pc.field("engine_id") == latest["engine_id"][-1]) & (
            pc.field("engine_run") == latest["engine_run"][-1]
        )
        _add_training(result, main, training)
        result.settings |= _optimizer_settings(updates.filter(training))
    for name, value in _context_settings(main).items():
        result.settings.setdefault(name, value)
    return result


def _last_metrics(reader: Reader) -> dict[tuple[str, str], float | None]:
    """Where engines of one name report at the same iteration, as for several splits, the second is `engine#2`."""
    latest: dict[tuple[str, str], tuple[int, dict[int, float | None]]] = {}
    for row in reader.arrow("metrics", ["engine", "name", "root_iteration", "engine_id", "value"]).to_pylist():
        key = (row["engine"], row["name"])
        if key not in latest or latest[key][0] != row["root_iteration"]:
            latest[key] = (row["root_iteration"], {})
        latest[key][1][row["engine_id"]] = row["value"]
    return {
        (engine if number == 1 else f"{engine}#{number}", name): value
        for (engine, name), (_, values) in latest.items()
        for number, value in enumerate(list(values.values())[-_MOST_NAMESAKES:], 1)
    }


def _add_training(result: Result, reader: Reader, training: pc.Expression) -> None:
    steps = reader.arrow("steps", ["iteration", "duration_ns"], training).drop_null()
    if not len(steps):
        return
    result.iterations = steps["iteration"][-1].as_py()
    result.step_s = float(np.median(steps["duration_ns"].to_numpy())) / 1e9
    for start in reader.arrow("runs", ["max_epochs", "epoch_length"], training).to_pylist()[-1:]:
        result.settings |= {name: value for name, value in start.items() if value is not None}

    is_first_batch = (pc.field("source") == "batch") & (pc.field("iteration") == steps["iteration"][0])
    every = reader.manifests[0].settings.get("every", 1)
    final_steps = max(int(len(steps) * _FINAL_SHARE), every)
    is_final_output = SCALAR_OUTPUT & (pc.field("iteration") > steps["iteration"][-1].as_py() - final_steps)
    columns = ["source", "path", "shape", "mean", "nonfinite"]
    leaves = reader.arrow("tensors", columns, training & (is_first_batch | is_final_output))
    batch = leaves.filter((pc.field("source") == "batch") & pc.field("nonfinite").is_valid())
    for shape in filter(None, batch["shape"].to_pylist()):
        result.settings.setdefault("batch_size", shape[0])
    result.loss = _mean_loss(leaves.filter(pc.field("source") == "output"))


def _mean_loss(outputs: pa.Table) -> float | None:
    """Of the output called `loss`, else of one whose name contains it, else of the first."""
    paths: list[str] = outputs["path"].unique().to_pylist()
    if not paths:
        return None
    path = min(paths, key=lambda path: (path.lower().split(".")[-1] != "loss", "loss" not in path.lower()))
    with np.errstate(all="ignore"):
        return float(outputs.filter(pc.field("path") == path)["mean"].to_numpy().mean())


def _optimizer_settings(updates: pa.Table) -> dict[str, Setting]:
    if not len(updates):
        return {}
    # The peak, as a warm-up begins near zero and a decay ends there.
    return {"optimizer": "+".join(updates["optimizer"].unique().to_pylist()), "lr": pc.max(updates["lr"]).as_py()}


def _context_settings(reader: Reader) -> dict[str, Setting]:
    """As they were first seen. An optimizer's go by their own names, and a scheduler's have its class in front."""
    if not reader.could_have("context"):
        return {}
    rows = reader.arrow("context", ["kind", "subject", "subject_id", "name", "value"]).to_pylist()
    optimizers = list(dict.fromkeys(row["subject_id"] for row in rows if row["kind"] == "optimizer"))
    schedulers = dict.fromkeys(row["subject"] for row in rows if row["kind"] == "scheduler")
    found: dict[str, Setting] = {"scheduler": "+".join(schedulers) or "none"}
    sources: dict[str, str] = {}
    for row in rows:
        kind, subject, name, value = row["kind"], row["subject"], row["name"], row["value"]
        if subject == "source":
            sources.setdefault(name, value)
        elif kind == "rng":
            is_given = value is not None and not (value.isdigit() and int(value) > LARGEST_GIVEN_SEED)
            found.setdefault("seed" if subject == "torch" else f"{subject}.seed", value if is_given else "none")
        elif kind == "optimizer" and row["subject_id"] != optimizers[0]:
            found.setdefault(f"optimizer{optimizers.index(row['subject_id']) + 1}.{name}", str(value))
        elif kind == "scheduler":
            found.setdefault(f"{subject}.{name}", str(value))
        else:
            found.setdefault(name, value[:_HASH_DIGITS] if name == "commit" else str(value))
    if sources:
        found["source"] = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:_HASH_DIGITS]
    return found


def _arguments(command: Sequence[str]) -> Iterator[tuple[str, Setting]]:
    """`--lr 0.1`, `--lr=0.1`, `lr=0.1` and `--amp` each give a name and a value. What is left is `command`."""
    values: dict[str, list[str]] = {"command": []}
    current = "command"
    for word in map(str, command):
        name, equals, value = word.partition("=")
        if _OPTION.match(word) or (equals and current == "command"):
            values.setdefault(name, []).extend([value] if equals else [])
            current = "command" if equals else name
        else:
            values[current].append(word)
    for name, words in values.items():
        yield name, " ".join(words) if words or name == "command" else True
