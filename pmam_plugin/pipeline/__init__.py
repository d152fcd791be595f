"""The stages of a run, from audio to results."""

from pmam_plugin.pipeline.embed import embed
from pmam_plugin.pipeline.ensemble import ensemble, score_saved
from pmam_plugin.pipeline.run import run
from pmam_plugin.pipeline.sweep import sweep

__all__ = ["embed", "ensemble", "run", "score_saved", "sweep"]
