"""The stages of a run, from audio to results."""

from pmam_plugin.pipeline.hdf5_export import embed
from pmam_plugin.pipeline.run import run
from pmam_plugin.pipeline.saved import ensemble, score_saved
from pmam_plugin.pipeline.sweeping import sweep

__all__ = ["embed", "ensemble", "run", "score_saved", "sweep"]
