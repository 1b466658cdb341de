"""Probes of what is saved and loaded."""
