"""Prototype-based masked audio pretraining (PMAM) for sound event detection."""

from pmam_plugin.version import __version__

__all__ = ["Detector", "__version__"]


def __getattr__(name: str) -> object:
    """`from pmam_plugin import Detector`, without every import of the package paying for torch."""
    if name == "Detector":
        from pmam_plugin.prediction import Detector

        return Detector
    raise AttributeError(name)
