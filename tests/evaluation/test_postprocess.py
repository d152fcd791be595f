import math

import numpy as np
import pytest
import scipy.ndimage

from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Filter, median, segments
from pmam_plugin.evaluation.scores import Track


@pytest.mark.parametrize("method", ["median", "sebb", "segments"])
@pytest.mark.parametrize("values", [[0.4], [0.0] * 30, [1.0] * 30, [0.1, 0.9]])
def test_post_processing_spans_the_clip_whatever_the_scores(method, values):
    (result,) = Filter.checked(method)([Track(np.arange(len(values) + 1) * 0.02, np.array(values))])
    assert result.boundaries[[0, -1]] == pytest.approx([0, 0.02 * len(values)])
    assert (np.diff(result.boundaries) > 0).all()
    assert min(values) - 1e-9 <= result.values.max() <= max(values) + 1e-9


def test_median_and_segments_by_hand():
    track = Track(np.arange(8) * 0.5, np.array([0, 1, 0, 0, 1, 1, 1.0]))
    assert median(track.boundaries, track.values[None], 1.5)[0].values.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert segments(track.boundaries, track.values[None])[0].values.tolist() == [0.5, 0, 1, 1]
    assert segments(track.boundaries, track.values[None])[0].boundaries.tolist() == [0, 1, 2, 3, 3.5]


@pytest.mark.parametrize("method", ["median", "sebb", "segments"])
def test_tracks_that_go_through_together_do_not_affect_each_other(method):
    rng, chosen = np.random.default_rng(0), Filter.checked(method)
    tracks = [
        Track(np.arange(n + 1) * 0.04, rng.random(n).round(1) * rng.integers(3) / 2) for n in [80] * 9 + [1, 1, 5, 80]
    ]
    for track, together in zip(tracks, chosen(tracks), strict=True):
        np.testing.assert_equal(together, chosen([track])[0])


@pytest.mark.parametrize(
    ("parameters", "size"), [({"length": 0}, 1), ({"length": 0.008}, 9), ({"length": 0.008, "even": 1}, 8)]
)
def test_medians_of_millisecond_frames_equal_scipys(parameters, size):
    track = Track((np.arange(251) * 44 / 44_100).round(6), np.random.default_rng(0).random(250))
    (filtered,) = Filter.checked("median", parameters)([track])
    np.testing.assert_array_equal(filtered.values, scipy.ndimage.median_filter(track.values, size, mode="reflect"))


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("median", {"length": math.inf}),
        ("median", {"length": math.nan}),
        ("median", {"length": -1}),
        ("segments", {"length": 0}),
        ("sebb", {"step_filter_length": 1e9}),
    ],
)
def test_a_length_out_of_range_is_refused(method, parameters):
    with pytest.raises(InputError, match="length"):
        Filter.checked(method, parameters)
