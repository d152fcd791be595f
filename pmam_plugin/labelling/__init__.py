"""Choosing which audio to label."""

from pmam_plugin.labelling.suggesting import suggest
from pmam_plugin.labelling.writing import Suggestion

__all__ = ["Suggestion", "suggest"]
