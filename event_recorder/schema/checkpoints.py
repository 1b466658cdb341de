"""The tables of what is saved and loaded."""

from event_recorder.schema.definitions import Channel, Column, Compared, Table

_FILE = Column("file", "text", "The file's name; null if it has none")

MAIN = (
    Table(
        "checkpoints",
        Channel.EVENTS,
        "File with training state that was written, removed or read, or a saver's decision to write none",
        (
            Column("action", "text", "`saved`, `declined`, `removed`, `renamed`, `read`, or `overwriting` until saved"),
            _FILE,
            Column("folder", "text", "Its folder, as an absolute path; null if it is not known"),
            Column("old_file", "text", "Of `renamed`: its name before"),
            Column("old_folder", "text", "Of `renamed`: its folder before"),
            Column("saver", "text", "The saver's class, or `torch.save`"),
            Column("saver_id", "int", "Tells Ignite's savers apart"),
            Column("score", "float", "What the saver's score function gave; null if it has none"),
            Column("score_name", "text", "The saver's `score_name`"),
            Column("score_source", "text", "The value that the score equals, such as `metrics.loss` or `output`"),
            Column("score_negated", "bool", "The score is the negative of that value"),
            Column("score_engine_id", "int", "The engine whose state has that value"),
            Column("holds", "text", "Of `model, optimizer, scheduler, scaler, engine, saver, counter`, those in it"),
            Column("keys", "text", "Its keys, joined by commas"),
            Column("weights", "text", "The fingerprint of each model in it, as in `snapshots`, joined by spaces"),
            Column("location", "text", "The user's `file:line` that made the saver, or else that did it"),
            Column("score_location", "text", "Where the score function is defined, if it is the user's"),
        ),
        trace="checkpoint {action} {file}",
        compared=(Compared("checkpoint", ("file", "action", "keys", "weights"), order=8),),
    ),
)

EVIDENCE = (
    Table(
        "loads",
        Channel.EVENTS,
        "Call of `load_state_dict`. Those that recur inside a run with no file read are thinned out",
        (
            Column("role", "text", "`model`, `optimizer`, `scheduler`, `scaler`, `engine` or `saver`"),
            Column("target", "text", "The class of the object that was loaded into"),
            Column("model_id", "int", "Of a model: as in `modes`"),
            Column("optimizer_id", "int", "Of an optimizer"),
            Column("target_engine_id", "int", "Of an engine: its `engine_id`"),
            Column("progress", "int", "The engine's iteration afterwards, or the steps in the optimizer's history"),
            Column("file", "text", "The file that was last read with such state in it"),
            Column("weights", "text", "The fingerprint of the weights that were given"),
            Column("weights_after", "text", "That of the model afterwards"),
            Column("matched", "int", "How many tensors were loaded"),
            Column("missing", "int", "How many of the model's were not given"),
            Column("unexpected", "int", "How many were given that the model lacks"),
            Column("missing_keys", "text", "The first few of them"),
            Column("unexpected_keys", "text", "The first few of them"),
            Column("renamed", "int", "Missing tensors for which there is an unexpected one of the same shape"),
            Column("head_missing", "bool", "The missing tensors are the model's last, and at most half of them"),
            Column("aliased", "bool", "The given tensors are the model's own, unchanged since any run last used it"),
            Column("location", "text", "The user's `file:line` that did it"),
        ),
        trace="load {role} state into {target}",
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
            Column("loaded", "bool", "State was loaded into it by `load_state_dict`"),
            Column("reinitialised", "bool", "No longer recorded"),
        ),
    ),
)
