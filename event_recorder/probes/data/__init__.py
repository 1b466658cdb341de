"""Probes of batches and the samples in them."""
