"""From audio to scores and events. Validation, testing and prediction all go through the same `Scorer`."""

from pmam_plugin.inference.detector import Detector
from pmam_plugin.inference.scorer import Scorer

__all__ = ["Detector", "Scorer"]
