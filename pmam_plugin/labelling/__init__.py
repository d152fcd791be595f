"""Choosing which audio to label."""

from pmam_plugin.labelling.output import Suggestion
from pmam_plugin.labelling.suggest import suggest

__all__ = ["Suggestion", "suggest"]
