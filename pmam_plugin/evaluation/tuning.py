"""Choosing post-processing and thresholds on validation data."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pmam_plugin.config.decoding_settings import PostprocessorSettings
from pmam_plugin.evaluation.library import sed_scores_eval
from pmam_plugin.evaluation.metrics import COLLARS, timeline_of
from pmam_plugin.evaluation.postprocess import POSTPROCESSORS, Filter
from pmam_plugin.evaluation.psds import PSDS1
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores


def untuned_filters(
    method: str, settings: PostprocessorSettings, classes: Sequence[str], segment_classes: Collection[str] = ()
) -> dict[str, Filter]:
    """`segment_classes` are scored by the second, where boxes have no use."""
    first = candidate_filters(method, settings.grid)[0].parameters
    return {
        name: Filter.checked("segments")
        if method == "sebb" and name in segment_classes and name not in settings.fixed
        else Filter.checked(method, settings.fixed.get(name, first))
        for name in classes
    }


def candidate_filters(method: str, grid: Mapping[str, Sequence[float]] | None = None) -> list[Filter]:
    """Every combination in `grid`, or else the method's usual candidates."""
    if not grid:
        return [Filter(method, parameters) for parameters in POSTPROCESSORS[method].candidates]
    return [
        Filter.checked(method, dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())
    ]


def tune_filters(
    method: str,
    scores: Mapping[str, Scores],
    reference: Reference,
    classes: Collection[str],
    grid: Mapping[str, Sequence[float]] | None = None,
) -> dict[str, Filter]:
    """For each of `classes`, the candidate with the best PSDS1 of its own. Ties go to the first."""
    timeline, candidates = timeline_of(scores, reference), candidate_filters(method, grid)

    def merit(name: str, candidate: Filter) -> float:
        tracks = dict(
            zip(timeline.clips, candidate([scores[clip].track(name) for clip in timeline.clips]), strict=True)
        )
        return timeline.psds({name: timeline.count(name, tracks, PSDS1)}, PSDS1).value

    return {name: candidates[np.argmax([merit(name, candidate) for candidate in candidates])] for name in classes}


def tune_thresholds(scores: Mapping[str, Scores], reference: Reference) -> dict[str, float]:
    """The threshold with the best collar F1, for each class that any threshold detects."""
    classes = reference.classes
    tables = {clip: scores[clip].table(classes) for clip in reference.events}
    best, _, _, thresholds, _ = sed_scores_eval.collar_based.best_fscore(tables, reference.triples(), **COLLARS)
    return {name: float(np.clip(thresholds[name], 0, 1)) for name in classes if best[name] > 0}
