"""DataFrames and plots of a recording. Each function takes a `Recording`; the `plot_*` ones need the `report` extra."""

from event_recorder.analysis.checkpoints import kept_checkpoints
from event_recorder.analysis.comparison import compare
from event_recorder.analysis.frames import (
    ITERATION_KEY,
    gradient_flow,
    handler_times,
    incidents,
    iterations,
    layers,
    stragglers,
    time_breakdown,
    update_ratios,
)
from event_recorder.analysis.plots.heat_maps import plot_gradient_flow, plot_update_ratios
from event_recorder.analysis.plots.layers import plot_layers
from event_recorder.analysis.plots.lines import plot_gradient_norm, plot_learning_rate, plot_loss, plot_metrics
from event_recorder.analysis.plots.times import plot_time_breakdown, plot_timeline

__all__ = [
    "ITERATION_KEY",
    "compare",
    "gradient_flow",
    "handler_times",
    "incidents",
    "iterations",
    "kept_checkpoints",
    "layers",
    "plot_gradient_flow",
    "plot_gradient_norm",
    "plot_layers",
    "plot_learning_rate",
    "plot_loss",
    "plot_metrics",
    "plot_time_breakdown",
    "plot_timeline",
    "plot_update_ratios",
    "stragglers",
    "time_breakdown",
    "update_ratios",
]
