"""Rules about runs, events and handlers."""
