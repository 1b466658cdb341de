"""The tables of backward passes, optimizers and schedulers."""

from event_recorder.schema.columns import (
    DURATION,
    GROUP,
    MEAN,
    NONFINITE,
    OPTIMIZER,
    PARAMETER,
    SCHEDULER,
    SHARDED,
    STATUS,
    STD,
)
from event_recorder.schema.definitions import BY_FUNCTION, Channel, Column, Compared, Table

MAIN = (
    Table(
        "optimizer_steps",
        Channel.OPTIM,
        "Parameter group, at a step",
        (*OPTIMIZER, GROUP),
        (
            Column("lr", "float", "Learning rate"),
            Column("skipped", "bool", "A `GradScaler` left the step out"),
            Column("norm_before_clip", "float", "Total gradient norm; null unless torch clipped"),
            Column("scale", "float", "The `GradScaler`'s scale; null without one"),
            Column("max_norm", "float", "The limit that the norm was clipped to, if it lay above"),
        ),
        grouped=True,
        trace=BY_FUNCTION,
        compared=(Compared("learning rate", ("optimizer", "group", "skipped"), ("lr",), order=5),),
    ),
    Table(
        "scheduler_steps",
        Channel.OPTIM,
        "Parameter group, at a scheduler call other than its constructor's",
        (*SCHEDULER, *OPTIMIZER, GROUP, Column("setting", "text", "What is scheduled: `lr` as a rule")),
        (Column("before", "float", "Its value before"), Column("after", "float", "Its value after")),
        grouped=True,
        trace=BY_FUNCTION,
    ),
    Table(
        "grad_stats",
        Channel.GRADS,
        "Parameter of an optimizer, as its step sees it: unscaled and after clipping",
        (*OPTIMIZER, *PARAMETER, Column("numel", "int", "Its number of elements"), SHARDED),
        (
            Column("requires_grad", "bool", "It is trainable"),
            Column("has_grad", "bool", "Its gradient is not None; otherwise the statistics are null"),
            Column("norm", "float", "L2 norm"),
            Column("max_abs", "float", "Largest magnitude"),
            MEAN,
            STD,
            NONFINITE,
        ),
        sampled=True,
        grouped=True,
        trace=BY_FUNCTION,
        compared=(Compared("gradient", ("parameter", "has_grad"), ("norm", "max_abs", "mean", "std"), order=6),),
    ),
    Table(
        "update_stats",
        Channel.UPDATES,
        "Parameter, at a step",
        (*OPTIMIZER, *PARAMETER, SHARDED),
        (
            Column("weight_norm", "float", "L2 norm before the step"),
            Column("update_norm", "float", "L2 norm of what the step added"),
        ),
        sampled=True,
        grouped=True,
        trace=BY_FUNCTION,
    ),
)

EVIDENCE = (
    Table(
        "backward_calls",
        Channel.OPTIM,
        "Outermost backward pass",
        (
            STATUS,
            DURATION,
            Column(
                "function", "text", "`backward`; `grad` for `autograd.grad` of parameters; `replay` of a CUDA graph"
            ),
        ),
        is_call=True,
        trace=BY_FUNCTION,
    ),
    Table(
        "objectives",
        Channel.OPTIM,
        "Backward pass from a single number, inside an engine",
        (Column("location", "text", "The user's `file:line` that led to it"),),
        (Column("value", "float", "That number: the loss, times a `GradScaler`'s scale"),),
    ),
    Table(
        "grad_buffers",
        Channel.OPTIM,
        "Watched parameter (two for each optimizer, or one without), at a backward call outside a closure",
        (*OPTIMIZER, *PARAMETER),
        (
            Column("held", "bool", "It had a non-zero gradient before the call"),
            Column("written", "bool", "The call left a new non-zero gradient"),
        ),
        grouped=True,
    ),
    Table(
        "schedulers",
        Channel.OPTIM,
        "Scheduler of an optimizer in `parameters`, stepped or not",
        (
            *SCHEDULER,
            *OPTIMIZER,
            Column("horizon", "int", "The number of calls that it was planned for, if it has one"),
            Column("location", "text", "The user's `file:line` that made it, if that was seen"),
        ),
    ),
)
