"""Detectors that post-process as the stock recipe does."""

from collections.abc import Sequence

from pmam_plugin.config.decoding_settings import PostprocessorSettings
from pmam_plugin.corpus import maestro
from pmam_plugin.evaluation.postprocess import Filter, Postprocessing
from pmam_plugin.evaluation.tuning import untuned_filters
from pmam_plugin.prediction import Detector, Scorer


def stock_detector(scorer: Scorer, median_frames: Sequence[int]) -> Detector:
    """With the recipe's median filters, and cSEBB at its defaults."""
    classes, grid = scorer.model.classes, scorer.grid
    medians = {
        name: Filter("median", {"length": frames * grid.hop / grid.sample_rate})
        for name, frames in zip(classes, median_frames, strict=True)
    }
    boxes = untuned_filters("sebb", PostprocessorSettings(), classes, maestro.CLASSES)
    thresholds = dict.fromkeys(classes, 0.5)
    return Detector(
        [scorer], {"median": Postprocessing(medians, thresholds), "sebb": Postprocessing(boxes, thresholds)}
    )
