"""The loss, which is the number that backward started from, and the other numbers that a step returns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.text import listing, short_location
from event_recorder.trace.tensors import any_item
from event_recorder.views.curves import Curve, Floats, joined
from event_recorder.views.optimizers import optimizer_classes, optimizer_labels, updates
from event_recorder.views.runs import EngineRun, curves_by_run, trainings
from event_recorder.views.tables import IN_ENGINE, RUN, Row, Tables, view

_AXES = pc.list_value_length(pc.field("shape"))
_NUMERIC_OUTPUT = (pc.field("source") == "output") & pc.field("nonfinite").is_valid()
#: Outputs that are single numbers.
SCALAR_OUTPUT = _NUMERIC_OUTPUT & (_AXES == 0)
#: MONAI repeats the loss for each sample, and a long list of samples has one row for each field.
_REPEATED_LOSS = (_AXES == 1) & pc.match_substring_regex(pc.field("path").cast("string"), r"(?i)^\*\..*loss")
#: An output is taken for the loss if they agree in this many iterations.
_COMPARED = 8


@view
def loss(tables: Tables, run: EngineRun) -> Curve:
    """The loss of each iteration of a run: the sum of its losses, if it has several. Empty if it is not known."""
    parts = _backward_losses(tables, run) or losses(tables, run)
    return joined(parts.values()).per_iteration()


@view
def losses(tables: Tables, run: EngineRun) -> dict[str, Curve]:
    """A run's loss by its name. With several optimizers, as in a GAN, each backward pass of a step has its own.

    A loss is named after the output that equals it, or else after its line. Where no backward pass was seen, an output
    stands in: one with "loss" in its name, or a number that is all that the step returns.
    """
    found = {}
    for line, curve in _backward_losses(tables, run).items():
        example = _examples(tables).get(run, run)
        path = _path_of(tables, example, _backward_losses(tables, example).get(line, Curve()))
        name = line if path is None else _name_of(path, "loss")
        found[line if name in found else name] = curve
    if found:
        return found
    path = _likeliest_loss(list(_outputs(tables, run)))
    if path is None or (path and "loss" not in path.lower()):
        return {}
    return {_name_of(path, "loss"): _outputs(tables, run)[path]}


def other_outputs(tables: Tables, run: EngineRun) -> dict[str, Curve]:
    """The single floats that the step returns besides its losses, by name. Those of each sample are left out."""
    by_name: dict[str, list[Curve]] = {}
    for path, curve in _outputs(tables, run).items():
        if not any(_are_equal(curve, known) for known in losses(tables, run).values()):
            by_name.setdefault(_name_of(path, "output"), []).append(curve)
    return {name: curves[0] for name, curves in by_name.items() if len(curves) == 1}


@view
def loss_path(tables: Tables, engine_id: int) -> str | None:
    """Which of an engine's scalar outputs is its loss. Where no backward pass shows that, its name has to."""
    training = next((run for run in trainings(tables) if run.engine_id == engine_id), None)
    if training is not None and (path := _path_of(tables, training, loss(tables, training))) is not None:
        return path
    part = next(tables.parts("tensors", ["path"], SCALAR_OUTPUT, engine_id=engine_id), None)
    return None if part is None else _likeliest_loss(part["path"].unique().to_pylist())


# Backward passes


@view
def _scaled_objectives(tables: Tables) -> dict[EngineRun, dict[str | None, Curve]]:
    """What each backward pass started from, times a `GradScaler`'s scale, by its run and its line."""
    return curves_by_run(tables, "objectives", "location", "value")


@view
def objectives(tables: Tables, training: EngineRun) -> dict[str | None, Curve]:
    """What each backward pass of a run started from, unscaled, by the user's line."""
    lines = _scaled_objectives(tables).get(training, {})
    steps = updates(tables).get(training.key)
    if steps is None or np.isnan(steps.scale).all():
        return lines
    has_scale = ~np.isnan(steps.scale)
    scales = steps.scale[has_scale]
    # A pass has the scale of the step that follows it. After a skipped last step, the scale is not known.
    scales = np.append(scales, np.nan if steps.skipped[has_scale][-1] else scales[-1])
    found = {}
    for line, passes in lines.items():
        scale = scales[np.searchsorted(steps.seq[has_scale], passes.seq)]
        with np.errstate(all="ignore"):
            found[line] = passes.with_values(passes.values / scale)[~np.isnan(scale)]
    return found


@view
def _backward_losses(tables: Tables, run: EngineRun) -> dict[str, Curve]:
    found = {
        name: curve.with_values(curve.values * _divisor(tables, run, name))
        for name, curve in _summed_passes(tables, run).items()
    }
    return found if len(found) > 1 else {name: _completed(tables, run, curve) for name, curve in found.items()}


@view
def _summed_passes(tables: Tables, run: EngineRun) -> dict[str, Curve]:
    """For each loss and iteration: the sum over its lines of the mean of their passes."""
    found = {}
    steps = updates(tables).get(run.key)
    # L-BFGS goes on to try other weights, and gives the loss at those that it began with.
    searches = steps is not None and optimizer_classes(tables)[steps.optimizer_id[0]] == "LBFGS"
    for name, lines in _passes_by_loss(tables, run).items():
        if curve := joined(passes.per_iteration("first" if searches else "mean") for passes in lines).per_iteration():
            found[name] = curve
    return found


def _completed(tables: Tables, run: EngineRun, curve: Curve) -> Curve:
    """The output that equals the loss stands in for the passes that show no number, such as a CUDA graph's replays."""
    if run.backward_calls <= len(curve):
        return curve
    unseen = np.setdiff1d(_backward_calls(tables)[run.key].iteration, curve.iteration)
    if not len(unseen) or (path := _path_of(tables, run, curve)) is None:
        return curve
    output = _outputs(tables, run)[path]
    return joined([curve, output[np.isin(output.iteration, unseen)]])


def _passes_by_loss(tables: Tables, run: EngineRun) -> dict[str, list[Curve]]:
    lines = objectives(tables, run)
    names = {line: short_location(line or "?") for line in lines}
    steps = updates(tables).get(run.key)
    if steps is None or len(np.unique(steps.optimizer_id)) == 1:
        return {f"backward at {listing(names.values())}": list(lines.values())}
    found: dict[str, list[Curve]] = {}
    for line, passes in lines.items():
        name = f"backward at {names[line]}"
        used = passes[passes.seq < steps.seq[-1]]
        users = steps.optimizer_id[np.searchsorted(steps.seq, used.seq)]
        # A helper function may run the passes of both adversaries.
        if ((np.diff(used.iteration) == 0) & (np.diff(users) != 0)).any():
            for user in dict.fromkeys(users.tolist()):
                found.setdefault(f"{name} for {optimizer_labels(tables)[user]}", []).append(used[users == user])
        else:
            found.setdefault(name, []).append(passes)
    return found


def _divisor(tables: Tables, run: EngineRun, name: str) -> int:
    """Accumulation divides the loss by the number of passes for each update. An output may show by how many."""
    most_passes = _most_passes_per_update(tables, run)
    if most_passes < 2:
        return 1
    example = _examples(tables).get(run, run)
    for output in _outputs(tables, example).values():
        returned, divided = _first_shared(output, _summed_passes(tables, example).get(name, Curve()))
        with np.errstate(all="ignore"):
            ratios = returned / divided
        ratios = ratios[np.isfinite(ratios)]
        # The tolerance allows for a division in bfloat16.
        if len(ratios) and 2 <= (factor := round(ratios[0])) <= most_passes and np.allclose(ratios, factor, rtol=1e-2):
            return int(factor)
    return 1


def _most_passes_per_update(tables: Tables, run: EngineRun) -> int:
    steps = updates(tables).get(run.key)
    if steps is None or not run.backward_calls:
        return 0
    passes = _backward_calls(tables)[run.key].seq
    each_optimizer = (steps.seq[steps.optimizer_id == optimizer] for optimizer in np.unique(steps.optimizer_id))
    return max(int(np.bincount(np.searchsorted(own, passes)).max()) for own in each_optimizer)


@view
def _backward_calls(tables: Tables) -> dict[tuple[int, int], Row]:
    return tables.groups("backward_calls", RUN, ["seq", "iteration"], IN_ENGINE)


# Outputs


def _outputs(tables: Tables, run: EngineRun) -> dict[str, Curve]:
    """By path. A long run may have them for only some of its steps."""
    return _outputs_by_run(tables).get(run, {})


@view
def _outputs_by_run(tables: Tables) -> dict[EngineRun, dict[str, Curve]]:
    is_single = _NUMERIC_OUTPUT & ((_AXES == 0) | _REPEATED_LOSS)
    # A float may be an integer in some steps, as `min(1, x)` is.
    floats = tables.totals("tensors", ["path"], is_single & pc.match_substring(pc.field("dtype"), "float"))
    is_float = pc.field("path").isin(pa.array([row.path for row in floats], pa.string()))
    return curves_by_run(tables, "tensors", "path", "mean", is_single & is_float)


@view
def _examples(tables: Tables) -> dict[EngineRun, EngineRun]:
    """For each training, the latest of its engine that has outputs. Of many short runs, only some do."""
    latest: dict[int, EngineRun] = {}
    found = {}
    for run in trainings(tables):
        if _outputs(tables, run):
            latest[run.engine_id] = run
        found[run] = latest.get(run.engine_id, run)
    return found


def _path_of(tables: Tables, run: EngineRun, curve: Curve) -> str | None:
    return _likeliest_loss([path for path, output in _outputs(tables, run).items() if _are_equal(output, curve)])


def _are_equal(output: Curve, loss: Curve) -> bool:
    first, second = _first_shared(output, loss)
    return bool(len(first) and np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True))


def _first_shared(output: Curve, loss: Curve) -> tuple[Floats, Floats]:
    output = output[: 16 * _COMPARED]
    loss = loss[loss.iteration <= output.iteration.max()]
    _, in_output, in_loss = np.intersect1d(output.iteration, loss.iteration, return_indices=True)
    return output.values[in_output[:_COMPARED]], loss.values[in_loss[:_COMPARED]]


def _likeliest_loss(paths: list[str]) -> str | None:
    """The path that is called `loss`, else one that contains the word, else the first."""
    return min(
        paths, key=lambda path: (path.lower().split(".")[-1] != "loss", "loss" not in path.lower()), default=None
    )


def _name_of(path: str, unnamed: str) -> str:
    """`loss` for `0.loss`, as a list may hold the outputs of each sample."""
    if path.isdigit():
        return f"output {path}"
    if any_item(path).startswith("*."):
        return any_item(path).removeprefix("*.")
    return path or unnamed
