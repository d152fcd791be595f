import itertools
import math

import numpy as np
import pandas as pd
import pytest
from conftest import shared

from pmam_plugin.evaluation.score_files import read_score_folder
from pmam_plugin.evaluation.scores import Scores, Track
from pmam_plugin.evaluation.sebb import find_boxes, sebb
from pmam_plugin.labels.events import Event


def boxes_of(track, *settings):
    return np.column_stack(find_boxes(track.boundaries, track.values[None], *settings)[1:])


def slow_boxes(track, length, merge_abs, merge_rel):
    """The method's four steps on a grid of whole numbers, where the arithmetic is exact."""
    values, half = track.values.tolist(), length // 2
    change = [sum(values[t : t + half]) - sum(values[max(t - half, 0) : t]) for t in range(len(values) + 1)]
    runs = [list(times) for _, times in itertools.groupby(range(len(change)), change.__getitem__)]
    edges = []
    for number, run in enumerate(runs):
        here = change[run[0]]
        before = change[run[0] - 1] if number else -math.inf
        after = change[run[-1] + 1] if number + 1 < len(runs) else math.inf
        if before < here > after:
            edges.append(run[0])
        elif before > here < after:
            edges.append(run[-1])
    boxes = list(zip(edges[::2], edges[1::2], strict=True))
    merged = [list(boxes[0])]
    for left, right in itertools.pairwise(boxes):
        gap, peaks = min(values[left[1] : right[0]]), [max(values[slice(*box)]) for box in (left, right)]
        if all(peak - gap < merge_abs and (peak + 0.001) / (gap + 0.001) < merge_rel for peak in peaks):
            merged[-1][1] = right[1]
        else:
            merged.append(list(right))
    return [(onset, offset, np.mean(values[onset:offset])) for onset, offset in merged]


@pytest.mark.parametrize("seed", range(20))
def test_csebb_equals_the_slow_method(seed):
    rng = np.random.default_rng(seed)
    values = np.repeat(rng.integers(1, 9, 25), rng.integers(1, 7, 25)).astype(float)
    track, settings = Track(np.arange(len(values) + 1.0), values), (6, *[(4, math.inf), (math.inf, 2.5)][seed % 2])
    np.testing.assert_allclose(boxes_of(track, *settings), slow_boxes(track, *settings))


def test_csebb_reproduces_the_authors_boxes():
    folder = shared("sebb")
    scores, boxes = read_score_folder(folder / "scores"), pd.read_csv(folder / "boxes.tsv", sep="\t")
    groups = boxes.groupby(["step_filter_length", "merge_abs", "merge_rel", "clip", "event_label"])
    assert len(groups) == 108
    for (*settings, clip, label), expected in groups:
        found = boxes_of(scores[clip].track(label), *settings)
        np.testing.assert_allclose(found[:, :2], expected[["onset", "offset"]], atol=1e-9)
        np.testing.assert_allclose(found[:, 2], expected["confidence"], atol=2e-5)


def test_thresholds_keep_or_drop_boxes_and_never_move_them():
    values = np.concatenate([np.zeros(10), np.linspace(0.7, 0.9, 20), np.zeros(20), np.full(10, 0.3), np.zeros(10)])
    boxed = Scores.from_tracks({"a": sebb(np.arange(71) / 10, values[None], 0.4, 0.2)[0]})
    assert boxed.events(0.1) == [Event(1, 3, "a"), Event(5, 6, "a")]
    assert boxed.events(0.75) == [Event(1, 3, "a")]
