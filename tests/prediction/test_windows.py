import numpy as np
import pytest
from conftest import noise

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.prediction.windows import Engine


def first_sample_of_each_frame(windows):
    return (window.audio[::4, None] for window in windows)


@pytest.mark.parametrize(("frames", "overlap"), [(1, 0), (8, 4), (9, 4), (8, 0), (9, 1)])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("pad_last", [False, True])
def test_windows_cover_every_frame_once_in_its_place(frames, overlap, batch_size, pad_last):
    engine = Engine(first_sample_of_each_frame, FrameGrid(100, 4, frames), ("a",), overlap, batch_size, pad_last)
    under_way = {samples: engine.start() for samples in (1, 31, 32, 33, 36, 48, 49, 500)}
    for samples, recording in under_way.items():
        for number, chunk in enumerate(np.array_split(np.arange(samples, dtype=np.float32), 7)):
            engine.feed(recording, chunk, last=number == 6)
    engine.flush()
    for samples, recording in under_way.items():
        scores = recording.take()
        assert recording.finished
        assert scores.end == samples / 100
        np.testing.assert_allclose(scores.values[:, 0], np.arange(0, samples, 4), rtol=1e-6)


def test_windows_that_disagree_are_joined_without_a_seam():
    def alternating(windows):
        return (np.full((100, 1), window.start == 50, np.float32) for window in windows)

    engine = Engine(alternating, FrameGrid(100, 1, 100), ("a",), 50, 8)
    recording = engine.start()
    engine.feed(recording, np.zeros(163, np.float32), last=True)
    engine.flush()
    assert 0.019 < np.abs(np.diff(recording.take().values[:, 0])).max() < 0.021


def test_recordings_that_share_batches_get_their_own_scores(detector):
    recordings = [noise(seconds) * gain for seconds, gain in ((0.3, 1), (21, 0.1), (2, 0.5), (3.1, 2))]
    together = detector.members[0].score_streams(np.array_split(audio, 5) for audio in recordings)
    for audio, scores in zip(recordings, together, strict=True):
        np.testing.assert_allclose(scores.values, detector.scores(audio, 16_000).values, atol=1e-5)
