"""Rules about gradients, optimizers and schedules."""
