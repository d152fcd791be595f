"""From audio to scores and events. Validation, testing and prediction all go through `Detector`."""

from pmam_plugin.inference.detector import Detector

__all__ = ["Detector"]
