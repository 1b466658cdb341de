"""The one model of a run. Commands, plots, reports and rules ask here, so that no two of them can disagree.

A view is a function of one process's `Tables`, computed once. It formats nothing and judges nothing. It reads only
through `Tables`, and so sees a live run as it was at one moment.

    tables, curves      reading rows, and numbers over time
    runs, outcome       which runs there were, and how they ended
    losses, metrics, optimizers, gradients      the numbers of each run
    data, weights       what it was given, and which weights it ran
    series              those numbers by name, on one axis of iterations through all runs
    times, settings, workflow, where            how long it took, what it ran with, how it is wired, where it is
"""
