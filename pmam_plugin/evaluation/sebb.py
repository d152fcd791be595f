"""Sound event bounding boxes by change detection: cSEBB (Ebbers et al., Interspeech 2024).

All rows of scores go through together, laid end to end.
"""

import math
from typing import NamedTuple

import numpy as np

from pmam_plugin.evaluation.scores import TIME_DECIMALS, Track

RATIO_FLOOR = 1e-3  # keeps the ratio of two scores near zero from being large


class Boxes(NamedTuple):
    """Each box's row of scores, its times in seconds, and its mean score."""

    rows: np.ndarray
    onsets: np.ndarray
    offsets: np.ndarray
    confidences: np.ndarray


def find_boxes(
    boundaries: np.ndarray, rows: np.ndarray, step_filter_length: float, merge_abs: float, merge_rel: float
) -> Boxes:
    """A gap is closed if it is near both of its neighbours by both thresholds."""
    half = step_filter_length / 2
    start, end = boundaries[[0, -1]]
    times = np.unique(np.add.outer([-half, 0, half], boundaries).round(TIME_DECIMALS))
    times = np.concatenate([[start], times[(times > start + 1e-6) & (times < end - 1e-6)], [end]])
    # The step filter's output is linear between these times. Its slope there comes from three scores, so that
    # plateaus are found exactly instead of through the rounding of running sums.
    frames = np.searchsorted(boundaries, (times[:-1] + times[1:]) / 2 + half * np.c_[-1:2])
    padded = np.pad(rows.astype(float), ((0, 0), (1, 1)))
    before, now, after = (padded.take(columns, 1) for columns in frames)
    row, first, stop = _candidates((after - now) - (now - before), now)

    # Events and the gaps after them alternate. The gap after a row's last event means nothing.
    edges = (np.column_stack([first, stop]) + row[:, None] * now.shape[1]).ravel()
    scores, areas = (np.append(values, 0) for values in (now, now * np.diff(times)))
    peaks, gaps = np.maximum.reduceat(scores, edges)[::2], np.minimum.reduceat(scores, edges)[1:-1:2]
    peaks = np.maximum(peaks[:-1], peaks[1:])
    closed = (peaks - gaps < merge_abs) & ((peaks + RATIO_FLOOR) / (gaps + RATIO_FLOOR) < merge_rel)
    apart = ~closed | (row[:-1] != row[1:])
    opens, closes = np.append(True, apart), np.append(apart, True)
    onsets, offsets = times[first[opens]], times[stop[closes]]
    sums = np.add.reduceat(areas, edges[np.column_stack([opens, closes]).ravel()])[::2]
    return Boxes(row[opens], onsets, offsets, sums / (offsets - onsets))


def _candidates(slopes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, onsets and offsets, as places in the times. An onset ends a rise, and an offset starts the next."""
    noise = 1e-12 * np.abs(scores)
    direction = (slopes > noise).view(np.int8) - (slopes < -noise).view(np.int8)
    direction[direction.min(1) >= 0] = -1  # with no fall, as in silence, the clip is one box
    direction = np.pad(direction, ((0, 0), (1, 1)), constant_values=1)
    moving = np.flatnonzero(direction)
    turns = np.flatnonzero(np.diff(direction.ravel()[moving]))
    row, first = np.divmod(moving[turns[::2]], direction.shape[1])
    return row, first, moving[turns[1::2] + 1] % direction.shape[1] - 1


def sebb(
    boundaries: np.ndarray,
    rows: np.ndarray,
    step_filter_length: float = 0.48,
    merge_abs: float = math.inf,
    merge_rel: float = math.inf,
) -> list[Track]:
    """Each box's confidence inside it and zero between boxes, so a threshold keeps or drops whole boxes."""
    boxes = find_boxes(boundaries, rows, step_filter_length, merge_abs, merge_rel)
    # A row with n boxes has 2n+2 edges: the clip's own two, and between them those of its boxes.
    places = 2 * (np.arange(len(boxes.rows)) + boxes.rows) + 1
    ends = np.cumsum(2 * np.bincount(boxes.rows) + 2)
    edges, values = np.full(ends[-1], boundaries[0], float), np.zeros(ends[-1], rows.dtype)
    edges[ends - 1], edges[places], edges[places + 1] = boundaries[-1], boxes.onsets, boxes.offsets
    values[places] = boxes.confidences
    lasting = np.append(edges[1:] != edges[:-1], True)
    edges, values, ends = edges[lasting], values[lasting], np.cumsum(lasting)[ends - 1].tolist()
    return [Track(edges[start:end], values[start : end - 1]) for start, end in zip([0, *ends], ends, strict=False)]
