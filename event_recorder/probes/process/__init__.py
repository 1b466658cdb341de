"""Probes of the process: its memory, warnings, code and settings."""
