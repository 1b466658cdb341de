"""Probes of models: their weights and modes, and the layers and losses inside a step."""
