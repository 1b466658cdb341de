"""Rules about layers, losses and parameters."""
