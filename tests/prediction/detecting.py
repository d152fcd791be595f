"""What the tests of prediction share."""

import csv

import numpy as np
import soundfile
from conftest import ROOT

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


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def stored_detector():
    """It finds Engine and Siren all over `bursts`."""
    return Detector.load(ROOT / "tests/stored/format-2/pmam", "cpu", "fp32")


def bursts(path, seed, seconds=1.0, comment=None):
    """Write noise that swells and fades."""
    samples = round(seconds * 16_000)
    audio = np.random.default_rng(seed).uniform(-0.3, 0.3, samples) * np.sin(np.linspace(0, 9, samples)) ** 4
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", 16_000, 1) as file:
        if comment:
            file.comment = comment
        file.write(audio)
    return path
