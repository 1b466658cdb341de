"""Models in the wrong mode, and outputs that keep their graphs."""

import math
from collections.abc import Iterator

import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.OUTPUT | Channel.OPTIM
_LAYER = "dropout or batch-norm layer"


@view
def _modes(run: Evidence) -> dict[int, list[Row]]:
    """By `engine_id`, for the models whose mode matters."""
    return grouped(run.rows("modes", None, pc.field("sensitive_layers") > 0), "engine_id")


@rule("wrong-module-mode", needs=_NEEDS, hint="Call model.train() at the top of the training step.")
def trained_in_eval_mode(run: Evidence) -> Iterator[Finding]:
    """A model with dropout or batch norm is trained in eval mode, as happens after a validation that does not switch
    back. Single layers held in eval mode inside a model in train mode are taken as frozen on purpose."""
    for engine_id, rows in _modes(run).items():
        resting = [row for row in rows if not (row.training or row.training_layers or row.acted)]
        if not resting or engine_id not in run.trainers:
            continue
        looks = (row for row in run.parameters if row.engine_id == engine_id and row.in_graph)
        trained = {row.model for row in looks if row.optimizer_id in run.optimizers}
        if row := next((row for row in resting if row.model in trained), None):
            layers = plural(row.sensitive_layers, _LAYER)
            yield Finding.error(
                row.engine,
                f"From epoch {row.epoch}, {row.engine} trains {row.model} in eval mode, with {layers} switched off.",
                at=row,
                location=run.run_location(engine_id),
                evidence={"layers": row.sensitive_layers},
            )


@rule("wrong-module-mode", needs=_NEEDS, hint="Call model.eval() at the top of the evaluation step.")
def evaluated_in_train_mode(run: Evidence) -> Iterator[Finding]:
    """An engine that never calls backward runs dropout or batch norm in train mode, so its results are noisy and
    depend on the batch. It is a note if the step returns nothing, as when it refreshes batch-norm statistics."""
    for engine_id, rows in _modes(run).items():
        row = next((row for row in rows if row.training and row.training_layers and row.acted), None)
        if row is not None and engine_id not in run.trainers:
            has_results = run.first("tensors", [], engine_id=engine_id, source="output") is not None
            layers = plural(row.training_layers, _LAYER)
            yield Finding.of(
                "error" if has_results else "note",
                row.engine,
                f"{row.engine} never calls backward, yet runs {row.model} in train mode with {layers} active.",
                at=row,
                location=run.run_location(engine_id),
                evidence={"layers": row.training_layers},
            )


@rule(
    "wrong-module-mode",
    needs=Channel.OUTPUT,
    tables="dropout_calls",
    hint="Pass training=self.training to it, or use nn.Dropout.",
)
def functional_dropout_ignores_eval_mode(run: Evidence) -> Iterator[Finding]:
    """A module in eval mode calls `F.dropout`, whose `training` is True unless it is told otherwise, so results are
    noisy. It is a note if the step runs the module several times, as Monte Carlo dropout does."""
    for row, *_ in grouped(run.rows("dropout_calls"), "location").values():
        step = {"engine_id": row.engine_id, "engine_run": row.engine_run, "iteration": row.iteration}
        repeated = run.first("layers", [], model=row.model, depth=0, call=3, **step)
        name = row.layer or row.model
        yield Finding.of(
            "warning" if repeated is None else "note",
            row.engine,
            f"{name} is in eval mode, yet its call of F.{row.function} drops {row.p:.0%} of the values.",
            at=row,
            location=row.location,
            evidence={"p": row.p},
        )


def _graph_limit(run: Evidence, engine_id: int, share_of_epoch: float, min_graphs: int, enough_graphs: int) -> float:
    """How many live graphs are too many. None is, if they wait for a later backward pass."""
    engine_runs = [one for one in run.engine_runs if one.engine_id == engine_id]
    steps = sum(one.steps for one in engine_runs)
    if 0 < sum(one.backward_calls for one in engine_runs) < 0.9 * steps:
        return math.inf
    lengths = [row.epoch_length for row in run.runs if row.engine_id == engine_id and row.epoch_length]
    return max(min_graphs, min(enough_graphs, share_of_epoch * max(lengths, default=steps)))


@rule(
    "output-holds-graph",
    needs=_NEEDS,
    tables="kept_graphs",
    explains=["memory-growth"],
    hint="Add up or store loss.item() or loss.detach(), and likewise the predictions.",
)
def step_keeps_its_graphs(
    run: Evidence, *, share_of_epoch: float = 0.75, min_graphs: int = 4, enough_graphs: int = 32
) -> Iterator[Finding]:
    """The step itself keeps each iteration's autograd graph, in a running sum or a list: `share_of_epoch` of an epoch's
    or `enough_graphs`, and at least `min_graphs`. A window of a few recent ones is fine."""
    for engine_id, rows in grouped(run.rows("kept_graphs", None, pc.field("alive") > 0), "engine_id").items():
        limit = _graph_limit(run, engine_id, share_of_epoch, min_graphs, enough_graphs)
        most = max(rows, key=lambda row: row.alive)
        by_outputs = run.first("tensors", [], pc.field("live_graphs") >= limit, engine_id=engine_id)
        if most.alive >= limit and by_outputs is None:
            yield Finding.warning(
                most.engine,
                f"The autograd graphs of {most.alive} earlier iterations were still alive at iteration "
                f"{most.iteration}. Something keeps the loss or the predictions without detaching them.",
                at=rows[0],
                location=most.location or run.run_location(engine_id),
                evidence={"live_graphs": most.alive},
            )


@rule(
    "output-holds-graph",
    needs=_NEEDS,
    explains=["memory-growth"],
    hint="Return .item() or .detach() from the step, and evaluate under torch.no_grad().",
)
def outputs_keep_their_graphs(
    run: Evidence, *, share_of_epoch: float = 0.75, min_graphs: int = 4, enough_graphs: int = 32
) -> Iterator[Finding]:
    """The step returns a tensor with its autograd graph, and the graphs pile up: `share_of_epoch` of an epoch's or
    `enough_graphs`, and at least `min_graphs`. It is a note if nothing keeps them, or if they wait for a later backward
    pass."""
    outputs = run.totals(
        "tensors",
        ["engine", "engine_id", "path"],
        pc.field("live_graphs").is_valid(),
        iteration=("root_iteration", "min"),
        alive=("live_graphs", "max"),
    )
    for engine_id, rows in grouped(outputs, "engine_id").items():
        limit = _graph_limit(run, engine_id, share_of_epoch, min_graphs, enough_graphs)
        kept = [row for row in rows if row.alive >= limit]
        alive = max(row.alive for row in kept or rows)
        names = listing(f"output.{row.path}".rstrip(".") for row in kept or rows)
        if kept:
            fate = f"Something keeps it: the graphs of at least {alive} earlier iterations were alive at once."
        else:
            fate = "Nothing piles these up, but storing or summing them would keep every graph."
        yield Finding.of(
            "warning" if kept else "note",
            names,
            f"{names} holds its autograd graph. {fate}",
            at=(kept or rows)[0],
            location=run.run_location(engine_id),
            evidence={"live_graphs": alive},
        )
