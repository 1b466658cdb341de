"""The one model of a run."""
