"""`pmam predict`: many recordings in, a folder of detections out."""

from pmam_plugin.prediction.batch import predict

__all__ = ["predict"]
