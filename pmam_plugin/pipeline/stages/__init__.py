"""The steps of a run. Each is a function of the run's context."""
