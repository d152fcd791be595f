"""Choosing post-processing and thresholds on validation data."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from pmam_plugin.config.decoding_settings import Parameters, PostprocessorSettings
from pmam_plugin.corpus import maestro
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.precision_recall import best_threshold, overlap_counts
from pmam_plugin.evaluation.postprocess import POSTPROCESSORS, Filter
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.evaluation.selection import DESED_CLASSES, Criterion

LONGEST_EVENT = 4.0  # seconds; longer ones gain nothing from a longer median
MEDIAN_SHARES = (2 / 3, 1 / 3, 1 / 8, 0)  # of an event
STEP_FILTER_FACTORS = (1, 1.6, 0.6)
WEIGHT_FACTORS = (1, 0, 0.5, 2)
MERGE_RATIOS = (2.2, 1.7, 3)


def check_postprocessing(postprocess: Mapping[str, PostprocessorSettings], classes: Collection[str]) -> None:
    """Raise an InputError for an unknown method, parameter or class, or a value out of range.

    The challenge's classes may be named for any data, as the presets name them.
    """
    for method, settings in postprocess.items():
        candidate_filters(method, settings.grid)
        for key, by_class in (("fixed", settings.fixed), ("candidates", settings.candidates)):
            unknown = sorted(by_class.keys() - {*classes, *DESED_CLASSES, *maestro.CLASSES})
            if unknown and classes:
                hint = suggestion(unknown[0], classes)
                raise InputError(f"postprocess.{method}.{key}: there is no class '{unknown[0]}'. {hint}")
        for parameters in itertools.chain(settings.fixed.values(), *settings.candidates.values()):
            Filter.checked(method, parameters)


def candidate_filters(method: str, grid: Mapping[str, Sequence[float]] | None = None) -> list[Filter]:
    """Every combination in `grid`, or else the method's usual candidates."""
    if not grid:
        return [Filter(method, parameters) for parameters in POSTPROCESSORS[method].candidates]
    return [
        Filter.checked(method, dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())
    ]


def candidates_by_class(
    method: str, settings: PostprocessorSettings, classes: Sequence[str], segment_classes: Collection[str] = ()
) -> dict[str, list[Filter]]:
    """The filters that each class chooses from. `segment_classes` are scored by the second, where boxes have no use."""
    common = candidate_filters(method, settings.grid)
    by_class = {}
    for name in classes:
        if name in settings.fixed:
            candidates = [Filter.checked(method, settings.fixed[name])]
        elif method == "sebb" and name in segment_classes:
            candidates = [Filter.checked("segments")]
        elif name in settings.candidates:
            candidates = [Filter.checked(method, parameters) for parameters in settings.candidates[name]]
        else:
            candidates = common
        by_class[name] = candidates if settings.tune else candidates[:1]
    return by_class


def untuned_filters(
    method: str, settings: PostprocessorSettings, classes: Sequence[str], segment_classes: Collection[str] = ()
) -> dict[str, Filter]:
    """Each class's first candidate."""
    return {name: found[0] for name, found in candidates_by_class(method, settings, classes, segment_classes).items()}


def tune_filters(
    candidates: Mapping[str, Sequence[Filter]], scores: Mapping[str, Scores], reference: Reference, criterion: Criterion
) -> dict[str, Filter]:
    """For each class, the candidate that scores best on its own.

    With few events, the best of many candidates is mostly the luckiest. So the first stays unless it is beaten by the
    criterion's margin, and so does that of a class with no events.
    """
    timeline = Timeline.of(reference, scores)
    chosen = {name: filters[0] for name, filters in candidates.items()}
    for name, filters in candidates.items():
        if len(filters) > 1 and name in timeline.truth:
            tracks = timeline.tracks(name, scores)
            values = [criterion.class_score(timeline, name, candidate(tracks)) for candidate in filters]
            values[0] += criterion.margin / len(timeline.truth[name])
            chosen[name] = filters[values.index(max(values))]
    return chosen


def tune_thresholds(
    scores: Mapping[str, Scores], reference: Reference, usual: float = 0.5, weight: float = 0
) -> dict[str, float]:
    """The threshold with the best F1 of events, for each class that any threshold detects.

    For a few events that may be one near 0, which would flood a recording with false alarms. So it is averaged with the
    `usual` one, which counts for `weight` events.
    """
    timeline = Timeline.of(reference, scores)
    thresholds = {}
    for name in timeline.truth:
        threshold = best_threshold(overlap_counts(timeline, name, timeline.tracks(name, scores)))
        if threshold is not None:
            thresholds[name] = threshold + (usual - threshold) * weight / (weight + len(timeline.truth[name]))
    return thresholds


def median_candidates(event_seconds: float, frame: float) -> list[Parameters]:
    """Odd numbers of frames. A filter erases events of under half its length, and one frame is no filter."""
    reaches = (int(min(event_seconds, LONGEST_EVENT) * share / frame / 2) for share in MEDIAN_SHARES)
    return [{"length": round((2 * reach + 1) * frame, 6) if reach else 0} for reach in dict.fromkeys(reaches)]


def sebb_candidates(event_seconds: float, frame: float) -> list[Parameters]:
    """Step filters as long as a short event. Above 0.64 s, the longest of cSEBB's authors, they grow more slowly."""
    usual = min(event_seconds, 0.8 * math.sqrt(event_seconds))
    halves = (max(round(usual * factor / frame / 2), 2) for factor in STEP_FILTER_FACTORS)
    return [
        {"step_filter_length": round(2 * half * frame, 6), "merge_rel": ratio}
        for half in dict.fromkeys(halves)
        for ratio in MERGE_RATIOS
    ]


def choose_weights(members: int, judge: Callable[[Sequence[float]], float]) -> list[float]:
    """Powers that add up to 1, for a product of the members' scores. From equal ones, each is changed in turn.

    A tie goes to the fewer members, which are quicker.
    """

    @functools.cache
    def rank(weights: tuple[float, ...]) -> tuple[float, int]:
        return judge(weights), weights.count(0)

    best = np.full(members, 1 / members)
    for member in range(members):
        trials = [np.where(np.arange(members) == member, factor * best, best) for factor in WEIGHT_FACTORS]
        best = np.array(max((tuple((one / one.sum()).round(6).tolist()) for one in trials if one.any()), key=rank))
    return best.tolist()
