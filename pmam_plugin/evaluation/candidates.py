"""The filters that are worth trying for a class, given how long its events last. The first is the default."""

import math

from pmam_plugin.config.decoding_settings import Parameters

LONGEST_EVENT = 4.0  # seconds; longer ones gain nothing from a longer median
MEDIAN_SHARES = (2 / 3, 1 / 3, 1 / 8, 0)  # of an event
STEP_FILTER_FACTORS = (1, 1.6, 0.6)
MERGE_RATIOS = (2.2, 1.7, 3)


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
