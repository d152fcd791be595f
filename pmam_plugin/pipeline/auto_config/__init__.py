"""The settings that follow from the data."""
