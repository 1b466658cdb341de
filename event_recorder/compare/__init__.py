"""Runs side by side: pairing them, where two part and why, sweeps, and tolerances."""
