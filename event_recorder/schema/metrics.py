"""The tables of metrics, and of the stoppers that go by them."""

from event_recorder.schema.definitions import BY_FUNCTION, Channel, Column, Table

_METRIC = (
    Column("metric", "text", "The metric's class"),
    Column("metric_id", "int", "Tells metric objects apart; the same wherever one is shared"),
)

MAIN = (
    Table(
        "metrics",
        Channel.OUTPUT,
        "Number in `state.metrics` at the end of an epoch, or changed by the end of the run",
        (
            Column("name", "text", "Its key; `recall[2]` for one of up to 1,000 values for each class"),
            Column("carried", "bool", "The program added it after an earlier run, so this one did not measure it"),
        ),
        (Column("value", "float", "Its value"),),
        grouped=True,
        trace=BY_FUNCTION,
    ),
)

EVIDENCE = (
    Table(
        "metric_objects",
        Channel.OUTPUT,
        "Name under which a metric object is attached to an engine that runs",
        (
            *_METRIC,
            Column("name", "text", "Its key in `state.metrics`"),
            Column("event", "text", "The event on which it is computed"),
            Column("better", "text", "`lower` or `higher`, if Ignite's class tells"),
            Column("same_as", "int", "No longer recorded"),
            Column("source_id", "int", "Of a `RunningAverage`: the `metric_id` of the metric that it averages"),
            Column("location", "text", "The user's `file:line` that made it, if that was seen"),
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
            Column("had_best", "bool", "It knew an earlier score to compare with"),
            Column("stopped", "bool", "Its patience ran out"),
            Column("score_source", "text", "The value that the score equals, such as `metrics.loss` or `output`"),
            Column("score_negated", "bool", "The score is the negative of that value"),
            Column("score_engine_id", "int", "The engine whose state has that value"),
            Column("score_location", "text", "Where the score function is defined"),
        ),
        trace="{stopper} scored {score}, waited {waited}",
    ),
)
