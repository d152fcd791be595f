"""PSDS1 on resampled clips. Systems that share the resamples can be compared pair by pair."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import coo_array

from pmam_plugin.evaluation.metrics import timeline_of
from pmam_plugin.evaluation.psds import MAX_FALSE_POSITIVES_AN_HOUR, PSDS1, Counts, usable_levels
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores

RESAMPLES = 1000
AT_A_TIME = 100  # resamples, which bounds the temporaries


def draw_resamples(clips: int, count: int = RESAMPLES) -> np.ndarray:
    """How often each clip is drawn, `[count,clips]`."""
    return np.random.default_rng(0).multinomial(clips, np.full(clips, 1 / clips), count)


def resampled_psds1(scores: Mapping[str, Scores], reference: Reference, draws: np.ndarray) -> np.ndarray:
    """One value for each row of `draws`, whose columns follow the reference's clips."""
    timeline = timeline_of(scores, reference)
    allowed = draws @ [reference.durations[clip] for clip in timeline.clips] / 3600 * MAX_FALSE_POSITIVES_AN_HOUR
    most = int(allowed.max())
    recalls = []
    for name in reference.classes:
        counts = timeline.count(
            name, {clip: scores[clip].track(name) for clip in timeline.clips}, PSDS1, _with_margin(most)
        )
        events = draws @ [sum(event.label == name for event in reference.events[clip]) for clip in timeline.clips]
        hits = _best_hits(counts, draws, most)
        recalls.append(hits / np.where(events > 0, events, np.nan)[:, None])  # a class that was not drawn is left out
    with np.errstate(invalid="ignore"):
        by_class = np.ma.masked_invalid(recalls)
    effective = (by_class.mean(0) - PSDS1.alpha_st * by_class.std(0)).filled(0).clip(0)
    widths = (allowed[:, None] - np.arange(most + 1)).clip(0, 1)
    return (effective * widths).sum(1) / allowed


def _with_margin(most: int) -> int:
    """No resample makes a threshold usable that has several times too many false alarms on the clips as they are."""
    return 4 * most + 50


def _best_hits(counts: Counts, draws: np.ndarray, most: int) -> np.ndarray:
    """`[resamples,most+1]`: the most hits that any threshold gives with at most that many false alarms."""
    best = np.zeros((len(draws), most + 2))  # the last column takes thresholds with too many
    order, usable = usable_levels(counts.levels, counts.false_alarms, _with_margin(most))
    clips, hits, alarms = (column[order] for column in counts[1:4])
    threshold = np.searchsorted(usable, np.arange(len(order)))
    changes = [
        coo_array((c, (threshold, clips)), (len(usable) + 1, draws.shape[1])).tocsr()[:-1] for c in (hits, alarms)
    ]
    # Most thresholds only widen a detection, which changes no count.
    telling = np.flatnonzero(sum(abs(change).sum(1) for change in changes))
    changes = [change[telling] for change in changes]
    for start in range(0, len(draws), AT_A_TIME):
        rows = np.arange(start, min(start + AT_A_TIME, len(draws)))
        found, wrong = ((change @ draws[rows].T).cumsum(0) for change in changes)
        np.maximum.at(best.ravel(), (rows * (most + 2) + wrong.clip(max=most + 1)).ravel(), found.ravel().astype(float))
    return np.maximum.accumulate(best[:, :-1], 1)
