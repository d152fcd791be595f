"""Sound event bounding boxes by change detection: cSEBB (Ebbers et al., Interspeech 2024)."""

import math
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.scores import TIME_DECIMALS, Track

RATIO_FLOOR = 1e-3  # keeps the ratio of two scores near zero from being large


class Boxes(NamedTuple):
    onsets: np.ndarray
    offsets: np.ndarray
    confidences: np.ndarray


def find_boxes(
    track: Track, step_filter_length: float = 0.48, merge_abs: float = math.inf, merge_rel: float = math.inf
) -> Boxes:
    """A gap is closed if it is near both of its neighbours by both thresholds."""
    edges = _change_points(track, step_filter_length / 2)
    if len(edges) > 2:
        lowest, highest = _extremes(track, edges)
        gaps, peaks = lowest[1::2], np.maximum(highest[:-1:2], highest[2::2])
        closed = (peaks - gaps < merge_abs) & ((peaks + RATIO_FLOOR) / (gaps + RATIO_FLOOR) < merge_rel)
        edges = edges[np.concatenate([[True], np.repeat(~closed, 2), [True]])]
    areas = track.integral(edges)
    return Boxes(edges[::2], edges[1::2], (areas[1::2] - areas[::2]) / (edges[1::2] - edges[::2]))


def sebb(
    track: Track, step_filter_length: float = 0.48, merge_abs: float = math.inf, merge_rel: float = math.inf
) -> Track:
    """Each box's confidence inside it and zero between boxes, so a threshold keeps or drops whole boxes."""
    boxes = find_boxes(track, step_filter_length, merge_abs, merge_rel)
    edges = np.concatenate([track.boundaries[:1], np.column_stack(boxes[:2]).ravel(), track.boundaries[-1:]])
    values = np.zeros(len(edges) - 1, track.values.dtype)
    values[1::2] = boxes.confidences
    lasting = np.diff(edges) > 0
    return Track(np.append(edges[:-1][lasting], edges[-1]), values[lasting])


def _change_points(track: Track, half: float) -> np.ndarray:
    """Onsets and offsets in turn: the local maxima and minima of the step filter's output."""
    start, end = track.boundaries[[0, -1]]
    shifted = np.concatenate([track.boundaries - half, track.boundaries, track.boundaries + half])
    times = np.unique(shifted.round(TIME_DECIMALS).clip(start, end))
    # The output is linear between these times. Its slope there comes from three scores, so that plateaus
    # are found exactly instead of through the rounding of running sums.
    middles = (times[:-1] + times[1:]) / 2
    padded = np.concatenate([[0.0], track.values, [0.0]])
    before, now, after = padded[np.searchsorted(track.boundaries, middles + half * np.c_[-1:2])]
    slopes = (after - now) - (now - before)
    moving = np.flatnonzero(np.abs(slopes) > 1e-12 * np.abs(now))
    if not len(moving):
        return np.array([start, end])
    rising = np.concatenate([[True], slopes[moving] > 0, [True]])
    turns = np.flatnonzero(rising[1:] != rising[:-1])
    # An onset is where a rise ends, and an offset is where the next one starts.
    onsets = np.append(start, times[moving + 1])[turns[::2]]
    offsets = np.append(times[moving], end)[turns[1::2]]
    return np.column_stack([onsets, offsets]).ravel()


def _extremes(track: Track, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest score between each two edges."""
    grid = np.union1d(track.boundaries, edges)
    starts = np.searchsorted(grid, edges)
    values = track.at(grid)[: starts[-1]].astype(float)
    return np.minimum.reduceat(values, starts[:-1]), np.maximum.reduceat(values, starts[:-1])
