"""Reading Ignite's handlers, metrics and checkpoints."""
