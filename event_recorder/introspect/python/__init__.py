"""Reading Python's objects, frames and source."""
