"""Matching events by their onsets and offsets."""

import numpy as np

from pmam_plugin.evaluation.metrics.counting.spans import Spans, paired_off, pairs_in_ranges, reaches
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.precision_recall import Tally

COLLAR = 0.2  # seconds, for onsets and offsets
OFFSET_COLLAR_SHARE = 0.2  # of the true event's length, if that is more


def collar_tally(timeline: Timeline, name: str, detected: Spans, *, rounded: bool = True) -> Tally:
    """Pair off as many of a class's detections and true events as lie within the collars of each other.

    Differences are `rounded` to the microsecond by sed_scores_eval. sed_eval takes them as floating point gives them,
    so that to it 1.1 s is outside the collar of 0.9 s.
    """
    truth = timeline.truth[name]
    nearby = 2 * COLLAR
    rows, events = pairs_in_ranges(
        np.searchsorted(truth.onsets, detected.onsets - nearby), np.searchsorted(truth.onsets, detected.onsets + nearby)
    )
    found, true = timeline.in_clips(detected[rows]), timeline.in_clips(truth[events])
    allows = reaches if rounded else np.greater_equal
    onset_fits = allows(COLLAR, np.abs(found.onsets - true.onsets))
    offset_fits = allows(np.maximum(COLLAR, OFFSET_COLLAR_SHARE * true.lengths), np.abs(found.offsets - true.offsets))
    fits = onset_fits & offset_fits
    matched = paired_off(rows[fits], events[fits], (len(detected), len(truth)))
    false_alarms = ~matched & ~timeline.slivers(name, detected)
    return Tally(int(matched.sum()), int(false_alarms.sum()), len(truth))
