"""The stages of a run, from audio to results."""

from pmam_plugin.pipeline.run import run

__all__ = ["run"]
