"""The data file, label tables and their formats, checks, splitting, synthesis and download."""
