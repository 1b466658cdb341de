"""The tables of what a run starts from: its code, settings, weights and random state."""

from event_recorder.schema.definitions import Channel, Column, Table

TABLES = (
    Table(
        "context",
        Channel.EVENTS,
        "Fact about the code or a setting, when it is first seen and when a later run or epoch finds it changed",
        (
            Column("kind", "text", "`code`, `environment`, `rng`, `optimizer` or `scheduler`"),
            Column("subject", "text", "`git`, `source`, `file`, `torch`, or an optimizer's or scheduler's class"),
            Column("subject_id", "int", "Its `optimizer_id` or `scheduler_id`"),
            Column("name", "text", "Such as `commit`, a module, a changed tracked file, `seed` or `weight_decay`"),
            Column("value", "text", "Its value; a hash for a module or a file"),
        ),
    ),
    Table(
        "snapshots",
        Channel.STATE,
        "Model, generator, optimizer or scheduler, when an epoch starts and when an outermost run starts or ends",
        (
            Column("moment", "text", "`run_start`, `epoch_start` or `run_end`"),
            Column("kind", "text", "`weights`, `rng`, `optimizer` or `scheduler`"),
            Column("subject", "text", "The model's variable, the generator's library, or else the class"),
            Column("subject_id", "int", "Its `model_id`, `optimizer_id` or `scheduler_id`"),
            Column("fingerprint", "text", "A hash of its state. For weights, one of their shapes and one of values"),
            Column(
                "progress", "int", "An optimizer's steps or a scheduler's calls; for a generator, 1 once it is used"
            ),
            Column("rate", "float", "An optimizer's first learning rate, or the last that a torch scheduler set"),
            Column("loaded", "bool", "State was loaded into it; null if a library may have done that unseen"),
            Column("reinitialised", "bool", "The weights that were last loaded into a model have all been replaced"),
        ),
    ),
)
