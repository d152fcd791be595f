"""The stages of a run, from audio to results."""

from pmam_plugin.pipeline.run import run
from pmam_plugin.pipeline.saved import score_saved

__all__ = ["run", "score_saved"]
