"""Plots that take and return matplotlib axes, and stay readable however long the run. They show the first process."""
