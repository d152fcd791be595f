"""What the tests of prediction share."""

import numpy as np
import soundfile

from pmam_plugin import Detector
from pmam_plugin.evaluation.postprocess import Filter, Postprocessing


def joined_test_clips(data_file):
    clips = sorted((data_file.parent / "test").iterdir())
    return np.concatenate([soundfile.read(clip, dtype="float32")[0] for clip in clips])[:-123]


def busy_detector(detector, recording):
    """With thresholds in the middle of its scores, so that it finds many events."""
    middles = np.median(detector.scores(recording, 16_000).values, 0) + 1e-5
    thresholds = dict(zip(detector.classes, middles.tolist(), strict=True))
    filters = {"sebb": Filter.checked("sebb", {"merge_abs": 1e-4}), "median": Filter.checked("median")}
    chosen = {name: Postprocessing(dict.fromkeys(thresholds, one), thresholds) for name, one in filters.items()}
    return Detector(detector.members, chosen)


def spans(events):
    return [(round(event.onset, 6), round(event.offset, 6), event.label) for event in sorted(events)]
