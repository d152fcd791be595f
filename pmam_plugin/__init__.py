"""Prototype-based masked audio pretraining (PMAM) for sound event detection."""

import importlib
from typing import TYPE_CHECKING

from pmam_plugin.version import __version__

__all__ = [
    "Detector",
    "Encoder",
    "Event",
    "InputError",
    "MaskedContextNetwork",
    "MaskedPrediction",
    "MeanTeacher",
    "PmamTrunk",
    "Prototypes",
    "Scores",
    "StockStudent",
    "__version__",
    "load_config",
    "pretrain",
]

if TYPE_CHECKING:
    from pmam_plugin.config import load_config
    from pmam_plugin.errors import InputError
    from pmam_plugin.evaluation.scores import Scores
    from pmam_plugin.host.student import StockStudent
    from pmam_plugin.labels.events import Event
    from pmam_plugin.models.encoder import Encoder
    from pmam_plugin.models.masking import MaskedContextNetwork
    from pmam_plugin.models.pmam import PmamTrunk
    from pmam_plugin.prediction import Detector
    from pmam_plugin.prototypes.clustering import Prototypes
    from pmam_plugin.training.masked_prediction import MaskedPrediction
    from pmam_plugin.training.mean_teacher import MeanTeacher
    from pmam_plugin.training.pretraining import pretrain
else:
    _HOMES = {
        "Detector": "prediction",
        "Encoder": "models.encoder",
        "Event": "labels.events",
        "InputError": "errors",
        "MaskedContextNetwork": "models.masking",
        "MaskedPrediction": "training.masked_prediction",
        "MeanTeacher": "training.mean_teacher",
        "PmamTrunk": "models.pmam",
        "Prototypes": "prototypes.clustering",
        "Scores": "evaluation.scores",
        "StockStudent": "host.student",
        "load_config": "config",
        "pretrain": "training.pretraining",
    }

    def __getattr__(name: str) -> object:
        """Import an export when it is first used, so that importing the package does not import torch."""
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
