"""Prototype-based masked audio pretraining (PMAM) for sound event detection."""

import importlib
from typing import TYPE_CHECKING

from pmam_plugin.version import __version__

__all__ = ["Detector", "Event", "InputError", "Scores", "__version__", "load_config"]

if TYPE_CHECKING:
    from pmam_plugin.config import load_config
    from pmam_plugin.errors import InputError
    from pmam_plugin.evaluation.scores import Scores
    from pmam_plugin.labels.events import Event
    from pmam_plugin.prediction import Detector
else:
    _HOMES = {
        "Detector": "prediction",
        "Event": "labels.events",
        "InputError": "errors",
        "Scores": "evaluation.scores",
        "load_config": "config",
    }

    def __getattr__(name: str) -> object:
        """Import an export when it is first used, so that importing the package does not import torch."""
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
