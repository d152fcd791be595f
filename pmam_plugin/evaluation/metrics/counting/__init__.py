"""Counting hits and false alarms, which all the metrics share."""
