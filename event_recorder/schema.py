"""The tables of a recording, and the channels that switch them on."""

import enum
from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1


class Channel(enum.Flag):
    EVENTS = enum.auto()
    DATA = enum.auto()
    OUTPUT = enum.auto()
    STATE = enum.auto()
    OPTIM = enum.auto()
    GRADS = enum.auto()
    UPDATES = enum.auto()
    ALL = EVENTS | DATA | OUTPUT | STATE | OPTIM | GRADS | UPDATES


def channel_names(channels: Channel) -> tuple[str, ...]:
    return tuple(name.lower() for name, one in Channel.__members__.items() if name != "ALL" and one in channels)


Kind = Literal["int", "float", "text", "bool", "ints", "time"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    meaning: str


@dataclass(frozen=True)
class Table:
    name: str
    channel: str
    row: str
    own: tuple[Column, ...]
    #: Columns that probes deliver as a matrix of numbers, in this order. The rest come from the rows' `Site`.
    measured: tuple[Column, ...] = ()

    @property
    def columns(self) -> tuple[Column, ...]:
        return COMMON + self.own + self.measured


COMMON = (
    Column("process", "text", "The process, unique across hosts"),
    Column("seq", "int", "Given when the thing begins; rises across all tables of a process"),
    Column("parent_seq", "int", "The row it happened inside, or null"),
    Column("timestamp", "time", "When it began: UTC, nanoseconds"),
    Column("global_rank", "int", "0 outside a distributed job"),
    Column("local_rank", "int", "0 outside a distributed job"),
    Column("attempt", "int", "0, and one more for each reuse of the run's name or elastic restart"),
    Column("engine", "text", "The innermost running engine; null outside any"),
    Column("engine_id", "int", "Tells engines of one name apart"),
    Column("engine_run", "int", "Which run of that engine, from 1. Resuming after `interrupt` continues a run"),
    Column("epoch", "int", "That engine's epoch"),
    Column("iteration", "int", "That engine's iteration. A fetch and its events carry the one that they feed"),
    Column("root_epoch", "int", "The outermost engine's epoch"),
    Column("root_iteration", "int", "The outermost engine's iteration"),
)

_STATUS = Column("status", "text", "`ran`, `filtered`, `raised`, `exhausted`, `skipped` or `unfinished`")
_DURATION = Column("duration_ns", "int", "Host time, including what happened inside; null if unfinished")
_EVENT = Column("event", "text", "The event's name")
_HANDLER = (
    Column("handler", "text", "Qualified name of the function, or the class of a callable object"),
    Column("handler_id", "int", "Tells callables of one name apart"),
)
_ATTACHED_AT = Column("location", "text", "The user's `file:line` that attached it")
_TARGET = (
    Column("target_engine", "text", "The engine concerned, which need not be the running one"),
    Column("target_engine_id", "int", "Its `engine_id`"),
)
_OPTIMIZER = (
    Column("optimizer", "text", "The optimizer's class"),
    Column("optimizer_id", "int", "Tells optimizers of one class apart"),
)
_SCHEDULER = (
    Column("scheduler", "text", "The scheduler's class"),
    Column("scheduler_id", "int", "Tells schedulers of one class apart"),
)
_MODEL = Column("model", "text", "The variable that holds the model, else its class; null if there is no model")
_PARAMETER = (_MODEL, Column("parameter", "text", "The `named_parameters()` name"))
_GROUP = Column("group", "int", "Index of the parameter group")
_SHARDED = Column("sharded", "bool", "The numbers describe this rank's shard alone")
_SHAPE = Column("shape", "ints", "Empty for a number; a string's length")
_MEAN = Column("mean", "float", "Mean")
_STD = Column("std", "float", "Population standard deviation")
_NONFINITE = Column("nonfinite", "int", "How many values are NaN or infinite")
_SPREAD = (Column("min", "float", "Smallest value"), Column("max", "float", "Largest value"), _MEAN, _STD, _NONFINITE)
_FINGERPRINT = Column("fingerprint", "float", "Position-weighted sum of up to 1,024 evenly spaced values")

_TABLES = (
    Table(
        "events",
        "events",
        "Fired event or `track_event` call",
        (
            _EVENT,
            Column("value", "text", "The tracked value as JSON, or its bounded repr as a JSON string"),
            Column("comment", "text", "The tracked comment; null for a fired event"),
            _DURATION,
        ),
    ),
    Table("handlers", "events", "Handler reached by an event", (_EVENT, *_HANDLER, _ATTACHED_AT, _STATUS, _DURATION)),
    Table(
        "steps",
        "events",
        "Call of the process function",
        (Column("function", "text", "Its name"), _STATUS, _DURATION),
    ),
    Table(
        "dataloader_calls",
        "events",
        "Data given to an engine, iterator made, or batch fetched",
        (
            Column("call", "text", "`load`, `iter` or `next`"),
            Column("name", "text", "The engine's name, or the name given to `track_load_dataloader_call`"),
            Column("num_loaders", "int", "How many loaders"),
            Column("lengths", "ints", "Their lengths; -1 if unsized"),
            Column("global_step", "int", "Iterations done"),
            Column("origin", "text", "Of a `load`: `run`, `set_data` or `tracked`"),
            Column("shuffled_by", "text", "Of a `load`: the sampler's class, if it is meant to shuffle"),
            _STATUS,
            _DURATION,
        ),
    ),
    Table(
        "registrations",
        "events",
        "Handler attached or removed",
        (
            Column("action", "text", "`attached` or `removed`"),
            _EVENT,
            *_HANDLER,
            Column("location", "text", "The user's `file:line` that did it"),
            Column("filter", "text", "Such as `every=10`; null if there is none"),
            *_TARGET,
            Column("duplicate_of", "int", "`handler_id` of an earlier one there with the same code and arguments"),
            Column("settings", "text", "Of an `EarlyStopping`: its patience and threshold, as JSON"),
        ),
    ),
    Table(
        "errors",
        "events",
        "Exception that reached an engine, once",
        (
            Column("type", "text", "Its class"),
            Column("message", "text", "Its text"),
            Column("traceback", "text", "The full stack"),
            Column("location", "text", "The innermost `file:line` of the user's code"),
        ),
        (Column("swallowed", "bool", "An `EXCEPTION_RAISED` handler took it and the engine went on"),),
    ),
    Table(
        "runs",
        "events",
        "Start or end of a call of `run`",
        (
            Column("action", "text", "`start`, then `completed`, `terminated`, `interrupted` or `raised`"),
            Column("epoch_length", "int", "`state.epoch_length`"),
            Column("epoch_length_given", "bool", "It was an argument of `run`"),
            Column("max_epochs", "int", "`state.max_epochs`"),
            Column("location", "text", "The user's `file:line` that called `run`"),
        ),
    ),
    Table(
        "restores",
        "events",
        "`load_state_dict` on an engine, or on an optimizer with a history",
        (
            Column("restored", "text", "`engine`, or the optimizer's class"),
            Column("restored_id", "int", "Its `engine_id` or `optimizer_id`"),
            Column("progress", "int", "The engine's iteration, or the optimizer's step count if it keeps one"),
            Column("location", "text", "The user's `file:line` that did it"),
        ),
    ),
    Table(
        "tensors",
        "data, output",
        "Leaf of a batch or an output",
        (
            Column("source", "text", "`batch` or `output`"),
            Column("path", "text", "Keys and indices joined by dots; empty if the leaf is the whole"),
            _SHAPE,
            Column("dtype", "text", "Such as `float32`; the Python type of anything but an array"),
            Column("device", "text", "Null for anything but an array"),
            Column("has_graph", "bool", "It holds an autograd graph"),
        ),
        (
            *_SPREAD,
            _FINGERPRINT,
            Column("live_graphs", "int", "Graphs of earlier outputs at this path that are still alive, up to 64"),
        ),
    ),
    Table(
        "metrics",
        "output",
        "Scalar in `state.metrics` at the end of an epoch, or changed by the end of the run",
        (Column("name", "text", "Its key"),),
        (Column("value", "float", "Its value"),),
    ),
    Table(
        "memory",
        "output",
        "End of an epoch",
        (
            Column("peak_rss_bytes", "int", "Peak resident memory of the process so far"),
            Column("gpu_bytes", "int", "CUDA memory held by tensors; null without CUDA"),
            Column("peak_gpu_bytes", "int", "Its peak so far"),
        ),
    ),
    Table(
        "modes",
        "output",
        "Model of a step, after the first step of an epoch and whenever its mode has changed",
        (
            _MODEL,
            Column("model_id", "int", "The same for one model in every engine"),
            Column("training", "bool", "The model's own `training` flag"),
            Column("sensitive_layers", "int", "Its dropout and batch-norm layers"),
            Column("training_layers", "int", "Those of them in train mode"),
            Column("acted", "bool", "The step drew random numbers for dropout or updated batch norm; null if unknown"),
        ),
    ),
    Table(
        "state_changes",
        "state",
        "Key that a handler or step rebound, added or removed",
        (
            *_HANDLER,
            *_TARGET,
            Column("key", "text", "Such as `metrics.accuracy`, `should_terminate` or `lr.SGD.0`"),
            Column("before_text", "text", "Summary of the old value; null if the key was added"),
            Column("after_text", "text", "Summary of the new value; null if the key was removed"),
        ),
    ),
    Table(
        "accesses",
        "state",
        "What a handler or step may do, inferred from its source",
        (
            *_HANDLER,
            Column("access", "text", "`read`, `write`, `run`, `fire` or `collective`"),
            *_TARGET,
            Column("key", "text", "The state key, event or collective; `metrics` stands for any metric"),
        ),
    ),
    Table("backward_calls", "optim", "Outermost call of backward", (_STATUS, _DURATION)),
    Table(
        "grad_buffers",
        "optim",
        "Watched parameter (two for each optimizer), at a backward call outside a closure",
        (*_OPTIMIZER, *_PARAMETER),
        (
            Column("held", "bool", "It had a non-zero gradient before the call"),
            Column("written", "bool", "The call left a new non-zero gradient"),
        ),
    ),
    Table(
        "optimizer_steps",
        "optim",
        "Parameter group, at a step",
        (*_OPTIMIZER, _GROUP),
        (
            Column("lr", "float", "Learning rate"),
            Column("skipped", "bool", "A `GradScaler` left the step out"),
            Column("norm_before_clip", "float", "Total gradient norm; null unless torch clipped"),
            Column("scale", "float", "The `GradScaler`'s scale; null without one"),
        ),
    ),
    Table(
        "scheduler_steps",
        "optim",
        "Parameter group, at a scheduler call other than its constructor's",
        (*_SCHEDULER, *_OPTIMIZER, _GROUP, Column("setting", "text", "What is scheduled: `lr` as a rule")),
        (Column("before", "float", "Its value before"), Column("after", "float", "Its value after")),
    ),
    Table(
        "schedulers",
        "optim",
        "Scheduler of an optimizer in `parameters`, stepped or not",
        (
            *_SCHEDULER,
            *_OPTIMIZER,
            Column("horizon", "int", "The number of calls that it was planned for, if it has one"),
            Column("location", "text", "The user's `file:line` that made it, if that was seen"),
        ),
    ),
    Table(
        "parameters",
        "optim",
        "Parameter and optimizer that holds it, at an engine's backward calls 1-4, 8, 16, ... and its run's end",
        (
            *_PARAMETER,
            *_OPTIMIZER,
            Column("location", "text", "The user's `file:line` that made the optimizer, if that was seen"),
            Column("requires_grad", "bool", "It is trainable"),
            Column("in_graph", "bool", "The loss depends on it; null at the end of a run"),
            Column("rectified", "bool", "A ReLU or clamp lies between it and the loss"),
            Column("registered", "bool", "The model's `parameters()` yields it"),
            Column("training", "bool", "Its module is in train mode"),
            _SHARDED,
        ),
        (_FINGERPRINT,),
    ),
    Table(
        "layer_inputs",
        "optim",
        "Input of a first trainable layer, at an engine's first backward calls",
        (*_PARAMETER, _SHAPE, Column("normalised_next", "bool", "A normalisation layer follows directly")),
        _SPREAD,
    ),
    Table(
        "grad_stats",
        "grads",
        "Parameter of an optimizer, as its step sees it: unscaled and after clipping",
        (*_OPTIMIZER, *_PARAMETER, Column("numel", "int", "Its number of elements"), _SHARDED),
        (
            Column("requires_grad", "bool", "It is trainable"),
            Column("has_grad", "bool", "Its gradient is not None; otherwise the statistics are null"),
            Column("norm", "float", "L2 norm"),
            Column("max_abs", "float", "Largest magnitude"),
            _MEAN,
            _STD,
            _NONFINITE,
        ),
    ),
    Table(
        "update_stats",
        "updates",
        "Parameter, at a step",
        (*_OPTIMIZER, *_PARAMETER, _SHARDED),
        (
            Column("weight_norm", "float", "L2 norm before the step"),
            Column("update_norm", "float", "L2 norm of what the step added"),
        ),
    ),
)

TABLES = {table.name: table for table in _TABLES}

FETCH_EVENTS = frozenset({"GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "DATALOADER_STOP_ITERATION"})
ITERATION_EVENTS = FETCH_EVENTS | {"ITERATION_STARTED", "ITERATION_COMPLETED"}
#: State keys that Ignite keeps up to date itself, unlike the metrics and the user's own attributes.
ENGINE_KEYS = frozenset(
    {"iteration", "epoch", "epoch_length", "max_epochs", "max_iters", "output", "batch", "dataloader", "seed", "times"}
)
#: Ignite's own events, in the order in which a run fires them.
BUILTIN_EVENTS = (
    "STARTED",
    "EPOCH_STARTED",
    "GET_BATCH_STARTED",
    "DATALOADER_STOP_ITERATION",
    "GET_BATCH_COMPLETED",
    "ITERATION_STARTED",
    "ITERATION_COMPLETED",
    "TERMINATE_SINGLE_EPOCH",
    "EXCEPTION_RAISED",
    "EPOCH_COMPLETED",
    "INTERRUPT",
    "TERMINATE",
    "COMPLETED",
)


def event_name(event: object) -> str:
    """The name under which an Ignite event, a custom event or a string is recorded."""
    name = getattr(event, "name", event)
    return name if type(name) is str else str(event)
