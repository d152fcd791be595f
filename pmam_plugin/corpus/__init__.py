"""The data file, and the checked splits that it names."""
