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
        "End of an epoch; step of an outermost engine, ever more rarely; inspected step among a run's first 64",
        (
            Column("moment", "text", "`epoch`, `step` or `inspection`"),
            Column("host_bytes", "int", "Resident memory that no file backs; the peak on macOS; 0 on Windows"),
            Column("gpu_bytes", "int", "What tensors hold on the models' accelerators; null without any"),
            Column("peak_rss_bytes", "int", "Of an epoch: peak resident memory of the process so far"),
            Column("peak_gpu_bytes", "int", "The accelerators' peak so far"),
            Column("live_graphs", "int", "Of an inspection: earlier steps whose autograd graphs are still alive"),
            Column("location", "text", "The user's last `file:line` in that step that added to a graph, yet no loss"),
        ),
    ),
)
