"""The sources of a new run's initial weights."""
