"""Plots that take and return matplotlib axes, and stay readable however long the run. They show the first process."""

from event_recorder.analysis.plots.heat_maps import plot_gradient_flow, plot_update_ratios
from event_recorder.analysis.plots.layers import plot_layers
from event_recorder.analysis.plots.lines import plot_gradient_norm, plot_learning_rate, plot_loss, plot_metrics, thin
from event_recorder.analysis.plots.times import plot_time_breakdown, plot_timeline

__all__ = [
    "plot_gradient_flow",
    "plot_gradient_norm",
    "plot_layers",
    "plot_learning_rate",
    "plot_loss",
    "plot_metrics",
    "plot_time_breakdown",
    "plot_timeline",
    "plot_update_ratios",
    "thin",
]
