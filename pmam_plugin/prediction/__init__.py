"""From audio to scores and events. Validation, testing and prediction all go through the same `Scorer`."""

from pmam_plugin.prediction.batch.predict import predict
from pmam_plugin.prediction.detector import Detector
from pmam_plugin.prediction.scorer import Scorer

__all__ = ["Detector", "Scorer", "predict"]
