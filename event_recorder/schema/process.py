"""The tables of the process: its warnings, memory, code and settings."""

from event_recorder.schema.definitions import Channel, Column, Table

MAIN = (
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
)

EVIDENCE = (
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
        "memory",
        Channel.OUTPUT,
        "End of an epoch",
        (
            Column("peak_rss_bytes", "int", "Peak resident memory of the process so far"),
            Column("gpu_bytes", "int", "CUDA memory held by tensors; null without CUDA"),
            Column("peak_gpu_bytes", "int", "Its peak so far"),
        ),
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
        "kept_graphs",
        Channel.OUTPUT,
        "Inspected step with a backward pass, among the first 64 of a run",
        (
            Column("alive", "int", "Earlier steps of the run whose autograd graphs are still alive"),
            Column("location", "text", "The user's last `file:line` in the step that added to a graph, yet no loss"),
        ),
    ),
    Table(
        "cpu_times",
        Channel.OUTPUT,
        "End of an outermost run, on Linux",
        (
            Column("running_ns", "int", "How long its thread was on a core"),
            Column("waiting_ns", "int", "How long it was ready to go on and had no core, as on a busy machine"),
        ),
    ),
)
