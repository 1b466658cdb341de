"""Probes of backward passes, optimizers and schedulers."""
