"""Models in the wrong mode, and steps that keep their graphs."""

from collections.abc import Iterator

import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.samples import (
    leaf_name,
)
from event_recorder.text import plural

_LAYER = "dropout or batch-norm layer"


@view
def _modes(run: Evidence) -> list[Row]:
    return run.rows("modes", None, pc.field("sensitive_layers") > 0)


@rule("wrong-module-mode")
def trained_in_eval_mode(run: Evidence) -> Iterator[Finding]:
    """A model with dropout or batch norm is trained in eval mode, as happens after a validation that does not switch
    back. Single layers held in eval mode inside a model in train mode are taken as frozen on purpose."""
    held = (row for row in run.parameters if row.in_graph and row.optimizer_id in run.optimizers)
    trained = {(row.engine_id, row.model) for row in held if row.engine_id in run.trainers}
    for row in _modes(run):
        if (row.engine_id, row.model) in trained and not (row.training or row.training_layers or row.acted):
            layers = plural(row.sensitive_layers, _LAYER)
            message = (
                f"From epoch {row.epoch}, {row.engine} trains {row.model} in eval mode, with {layers} switched off."
            )
            yield Finding.error(row.engine, message, at=row, evidence={"layers": row.sensitive_layers})


@rule("wrong-module-mode")
def evaluated_in_train_mode(run: Evidence) -> Iterator[Finding]:
    """An engine that never calls backward runs dropout or batch norm in train mode, so its results are noisy and
    depend on the batch. A step that returns nothing, as when it refreshes batch-norm statistics, is fine."""
    active = (row for row in _modes(run) if row.training and row.training_layers and row.acted)
    for engine_id, (row, *_) in grouped(active, "engine_id").items():
        if engine_id not in run.trainers and run.first("tensors", [], engine_id=engine_id, source="output"):
            layers = plural(row.training_layers, _LAYER)
            message = f"{row.engine} never calls backward, yet runs {row.model} in train mode with {layers} active."
            yield Finding.error(row.engine, message, at=row, evidence={"layers": row.training_layers})


@rule("wrong-module-mode", tables="operations", hint="Pass training=self.training to it, or use nn.Dropout.")
def functional_dropout_ignores_eval_mode(run: Evidence) -> Iterator[Finding]:
    """A module in eval mode calls `F.dropout`, whose `training` is True unless it is told otherwise, so results are
    noisy. A step that runs the model several times, as Monte Carlo dropout does, is fine."""
    for row, *_ in grouped(run.rows("operations", role="dropout"), "location").values():
        if not run.first("layers", [], engine_id=row.engine_id, model=row.model, depth=0, call=3):
            message = (
                f"{row.layer or row.model} is in eval mode, yet its F.{row.operation} drops {row.p:.0%} of the values."
            )
            yield Finding.warning(row.engine, message, at=row)


@rule("output-holds-graph")
def graphs_pile_up(
    run: Evidence, *, share_of_epoch: float = 0.75, min_graphs: int = 4, enough_graphs: int = 32
) -> Iterator[Finding]:
    """Something keeps each iteration's autograd graph, from the step's output or inside the step: those of a share of
    `share_of_epoch` of an epoch or `enough_graphs`, and at least `min_graphs`. A window of a few recent ones is fine,
    and so are graphs that wait for a later backward pass."""
    for engine_id, own in grouped(run.engine_runs, "engine_id").items():
        steps = sum(one.steps for one in own)
        if 0 < sum(one.backward_calls for one in own) <= steps / 2:
            continue
        lengths = [row.epoch_length for row in run.runs if row.engine_id == engine_id and row.epoch_length]
        limit = max(min_graphs, min(enough_graphs, share_of_epoch * max(lengths, default=steps)))
        too_many = pc.field("live_graphs") >= limit
        row = run.first("tensors", None, too_many, engine_id=engine_id)
        if row := row or run.first("memory", None, too_many, engine_id=engine_id):
            subject = leaf_name(row.path, "output") if hasattr(row, "path") else row.engine
            message = (
                f"The autograd graphs of {row.live_graphs} earlier iterations were still alive. Something keeps the "
                "loss or the predictions without detaching them."
            )
            at = Row(engine=row.engine, location=getattr(row, "location", None))
            yield Finding.warning(subject, message, at=at, evidence={"live_graphs": row.live_graphs})
