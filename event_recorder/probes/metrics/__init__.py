"""Probes of metrics, and of the scores that savers and stoppers make of them."""
