"""Rules about batches, labels and validation data."""
