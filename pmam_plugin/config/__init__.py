"""Validated settings, and the presets that fill them in."""

from pmam_plugin.config.loading import load_config, preset_names
from pmam_plugin.config.run_settings import Config

__all__ = ["Config", "load_config", "preset_names"]
