"""Score files, post-processing and metrics."""
