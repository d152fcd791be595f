"""A run's folder: its stages, its outputs, and its records of data use and energy."""
