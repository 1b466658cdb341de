"""Rules about memory, speed and ranks."""
