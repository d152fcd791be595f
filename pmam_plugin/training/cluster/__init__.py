"""Several processes on one run: their start, SLURM, and ending together."""
