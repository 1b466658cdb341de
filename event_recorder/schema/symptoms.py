"""The tables that show whether training works at all: its loss, its steps, its memory, and what it was warned of."""

from event_recorder.schema.columns import OPTIMIZER, PARAMETER
from event_recorder.schema.definitions import Channel, Column, Table

TABLES = (
    Table(
        "warnings",
        Channel.EVENTS,
        "Python warning that the filters let through, once; up to 3 texts for one line, and 256 in all",
        (
            Column("category", "text", "Its class"),
            Column("message", "text", "Its text"),
            Column("location", "text", "The `file:line` that Python shows with it"),
            Column("user_location", "text", "The innermost `file:line` of the user's code at the time"),
        ),
        trace="{category}: {message}",
    ),
    Table(
        "objectives",
        Channel.OPTIM,
        "Backward pass from a single number, inside an engine",
        (Column("location", "text", "The user's `file:line` that led to it"),),
        (Column("value", "float", "That number: the loss, times a `GradScaler`'s scale"),),
    ),
    Table(
        "weight_changes",
        Channel.OPTIM,
        "One of up to 8 parameters of an optimizer, at its steps 1, 2, 4, 8, ... in a run and at the run's end",
        (
            *OPTIMIZER,
            *PARAMETER,
            Column("dtype", "text", "Such as `float32`"),
            Column("step", "int", "Which step of the optimizer in this run; null at the run's end"),
            Column("location", "text", "The user's `file:line` that led to the step"),
        ),
        (
            Column("weight_rms", "float", "Root mean square of up to 256 evenly spaced values, before the step"),
            Column("update_rms", "float", "That of what the step added to them"),
            Column("drift_rms", "float", "That of their change since the run's first step began"),
            Column("moved", "float", "The share of them that has changed since then"),
        ),
        grouped=True,
    ),
    Table(
        "memory_samples",
        Channel.OUTPUT,
        "Step or end of an epoch of an outermost engine: the first 32 of each, then ever fewer",
        (Column("moment", "text", "`step` or `epoch`"),),
        (
            Column("host_bytes", "float", "Resident memory that no file backs; the peak on macOS; null on Windows"),
            Column("device_bytes", "float", "What tensors hold on the models' accelerators; null without any"),
        ),
    ),
    Table(
        "stopping_scores",
        Channel.STATE,
        "Call of Ignite's `EarlyStopping`",
        (
            Column("stopper", "text", "Its class"),
            Column("stopper_id", "int", "Tells stoppers apart"),
            Column("score", "float", "What its score function gave"),
            Column("maximises", "bool", "It takes a higher score for better"),
            Column("threshold", "float", "The least change that it counts as an improvement"),
            Column("waited", "int", "Calls without an improvement, this one included"),
            Column("stopped", "bool", "Its patience ran out"),
            Column("score_source", "text", "The value that the score equals, such as `metrics.loss` or `output`"),
            Column("score_negated", "bool", "The score is the negative of that value"),
            Column("score_engine_id", "int", "The engine whose state has that value"),
            Column("score_location", "text", "Where the score function is defined"),
        ),
        trace="{stopper} scored {score}, waited {waited}",
    ),
)
