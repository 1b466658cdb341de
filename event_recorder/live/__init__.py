"""What acts during a run: the live trace, progress lines, saved files, interventions and short tracebacks."""
