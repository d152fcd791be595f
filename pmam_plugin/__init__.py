"""Prototype-based masked audio pretraining (PMAM) for sound event detection."""

__version__ = "0.1.0"
