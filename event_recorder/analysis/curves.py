"""What happened in each iteration: loss, learning rate, gradients and updates."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from event_recorder.analysis.reduce import floats, totals
from event_recorder.analysis.timing import PARTS, RUN, engine_names, loop_rows, per_process
from event_recorder.schema import ITERATION_EVENTS
from event_recorder.storage.read.query import Filters
from event_recorder.storage.reader import Readable, Reader

ITERATION = [*RUN, "iteration"]
_AXES, _PATH = pc.list_value_length(pc.field("shape")), pc.field("path")
#: MONAI repeats the loss for each sample, and a long list of samples has one row for each field.
_IS_REPEATED_LOSS = (_AXES == 1) & pc.starts_with(_PATH, "*.") & pc.match_substring(_PATH, "loss", ignore_case=True)
#: Outputs that are single numbers.
SCALAR_OUTPUT = (pc.field("source") == "output") & ((_AXES == 0) | _IS_REPEATED_LOSS) & pc.field("nonfinite").is_valid()


def loss_path(reader: Reader, engine_id: int) -> str | None:
    """Which scalar output is the loss: the one called so, else one whose name contains it, else the first."""
    own = SCALAR_OUTPUT & (pc.field("engine_id") == engine_id)
    part = next((part for part in reader.chunks("tensors", ["path"], own) if len(part)), None)
    paths = [] if part is None else part["path"].unique().to_pylist()
    return min(
        paths, key=lambda path: (path.lower().split(".")[-1] != "loss", "loss" not in path.lower()), default=None
    )


def losses(reader: Reader, engine_id: int) -> pd.DataFrame:
    """`seq`, the iteration and `loss`, for a reader of one process."""
    path = loss_path(reader, engine_id)
    own = SCALAR_OUTPUT & (pc.field("engine_id") == engine_id) & (pc.field("path") == (path or ""))
    return reader.table("tensors", ["seq", *ITERATION, "mean"], own).rename(columns={"mean": "loss"})


def gradient_norms(reader: Reader) -> pd.DataFrame:
    """The total `norm` at each optimizer step, in order, for a reader of one process."""
    results = {"squares": (lambda part: pc.multiply(part["norm"], part["norm"]), "sum"), "seq": ("seq", "min")}
    steps = totals(reader, "grad_stats", ["timestamp", "optimizer_id", *ITERATION], results, using=["norm"])  # type: ignore[arg-type]
    return steps.assign(norm=np.sqrt(floats(steps.squares))).drop(columns=["timestamp", "squares"])


def iterations(recording: Readable, engine: str | None = None) -> pd.DataFrame:
    """One row for each iteration of the outermost engines, or of the one named.

    `lr` is that of the first parameter group to step, and `grad_norm` covers all the optimizers that stepped.
    """
    reader = recording.pinned()
    return per_process(reader, [_iterations(process, engine) for process in reader.each_process()])


def _iterations(reader: Reader, engine: str | None) -> pd.DataFrame:
    rows = reader.table("steps", [*ITERATION, "epoch", "timestamp"], loop_rows(reader, "steps", engine))
    rows.insert(0, "engine", rows.engine_id.map(engine_names(reader)))
    index = pd.MultiIndex.from_frame(rows[ITERATION])

    def aligned(frame: pd.DataFrame, column: str) -> np.ndarray:
        return floats(frame.drop_duplicates(ITERATION).set_index(ITERATION)[column].reindex(index))  # type: ignore[no-any-return]

    engines = [losses(reader, engine_id) for engine_id in rows.engine_id.dropna().unique().tolist() or [0]]
    rows["loss"] = aligned(pd.concat(engines), "loss")
    rows["lr"] = aligned(reader.table("optimizer_steps", [*ITERATION, "lr"], [("group", "==", 0)]), "lr")
    norms = gradient_norms(reader)
    squares = norms.assign(known=norms.norm**2, lost=norms.norm.isna()).groupby(ITERATION)[["known", "lost"]].sum()
    rows["grad_norm"] = aligned(np.sqrt(squares.known.where(squares.lost == 0)).reset_index(), "known")
    for part, table in PARTS.items():
        chosen = loop_rows(reader, table, engine)
        chosen &= pc.field("event").isin(sorted(ITERATION_EVENTS)) if table == "events" else True
        rows[part] = (
            np.nan_to_num(aligned(totals(reader, table, ITERATION, {"ns": ("duration_ns", "sum")}, chosen), "ns")) / 1e9
        )
    return rows


_PARAMETER_STEP = [
    "process",
    "global_rank",
    "engine",
    "epoch",
    "iteration",
    "optimizer",
    "optimizer_id",
    "model",
    "parameter",
]


def gradient_flow(recording: Readable, filters: Filters = None) -> pd.DataFrame:
    """Each parameter's gradient at each step. `rms`, the norm for each element, compares layers of any size."""
    columns = [*_PARAMETER_STEP, "numel", "has_grad", "norm", "max_abs", "nonfinite"]
    rows = recording.pinned().table("grad_stats", columns, filters)
    return rows.assign(rms=floats(rows.norm) / np.sqrt(np.maximum(floats(rows.numel), 1)))


def update_ratios(recording: Readable, filters: Filters = None) -> pd.DataFrame:
    """Each parameter's update relative to its weights, at each step. It needs the `updates` channel."""
    rows = recording.pinned().table("update_stats", [*_PARAMETER_STEP, "weight_norm", "update_norm"], filters)
    return rows.assign(ratio=rows.update_norm / rows.weight_norm.where(rows.weight_norm > 0))


def frozen_parameters(reader: Reader) -> set[tuple[str, str]]:
    """The model and name of each parameter that was never seen to be trainable, for a reader of one process."""
    key, tables = ["model", "parameter"], ("parameters", "grad_stats")
    seen = pd.concat(totals(reader, table, key, {"trainable": ("requires_grad", "sum")}) for table in tables)
    trainable = seen.fillna({"model": ""}).groupby(key).trainable.sum()
    return set(trainable.index[trainable == 0])
