"""The figures of the baseline's test stage, under its names and with its conventions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pmam_plugin.evaluation.metrics.maestro import maestro_metrics
from pmam_plugin.evaluation.metrics.psds import PSDS1, PSDS2
from pmam_plugin.evaluation.metrics.summary import event_metrics, psds, score_metrics
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores

OPERATING_POINTS = np.arange(0.01, 1, 0.02)  # psds_eval sees these thresholds alone


def _at_operating_points(scores: Scores) -> Scores:
    passed = np.searchsorted(OPERATING_POINTS, scores.values)
    return replace(scores, values=np.where(passed > 0, passed, -np.inf))


def stock_metrics(
    scores: Mapping[str, Scores], desed: Reference, maestro: Reference, model: str = "teacher"
) -> dict[str, float]:
    """`scores` holds the post-processed clips of both test sets, and `model` goes into the names."""
    # The stock stage never scores the clips without events, but psds_eval counts their hours.
    with_events = desed.without_empty_clips()
    exact = score_metrics(scores, with_events)
    classes = tuple(desed.classes)
    silent = Scores(np.array([0, 1]), np.full((1, len(classes)), -np.inf), classes)
    coarse = {clip: _at_operating_points(scores[clip]) if found else silent for clip, found in desed.events.items()}
    events = event_metrics({clip: scores[clip].events(0.5) for clip in with_events.events}, desed)
    # psds_eval leaves a class that has no hit out of its average.
    detected = [figures["intersection_f1"] for figures in events["per_class"].values() if figures["intersection_f1"]]
    long_form = maestro_metrics(scores, maestro)
    figures = {
        "psds1/psds_eval": psds(coarse, desed, PSDS1).value,
        "psds2/psds_eval": psds(coarse, desed, PSDS2).value,
        "intersection_f1_macro_thres05/psds_eval": float(np.mean(detected or 0)),
        "collar_f1_macro_thres05/sed_eval": events["collar_f1"],
        "psds1/sed_scores_eval": exact["psds1"],
        "psds2/sed_scores_eval": exact["psds2"],
        "intersection_f1_macro_thres05/sed_scores_eval": exact["intersection_f1"],
        "collar_f1_macro_thres05/sed_scores_eval": exact["collar_f1"],
        "segment_f1_macro_thresopt/sed_scores_eval": long_form.get("segment_f1_best"),
        "segment_mauc/sed_scores_eval": long_form.get("mauc"),
        "segment_mpauc/sed_scores_eval": long_form.get("mpauc"),
    }
    return {f"test/{model}/{name}": value for name, value in figures.items() if value is not None}
