"""Which run folder a process joins, and as which rank."""
