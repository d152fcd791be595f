import numpy as np
import pytest
import soundfile
from conftest import noise

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.evaluation.scores import read_scores
from pmam_plugin.prediction.windows import Stitcher, Windower


@pytest.mark.parametrize("frames", [1, 8, 9])
@pytest.mark.parametrize("samples", [1, 31, 32, 33, 36, 48, 49, 500])
def test_windows_cover_every_frame_once_in_its_place(frames, samples):
    grid, audio = FrameGrid(100, 4, frames), np.arange(samples, dtype=np.float32)
    windower, stitcher = Windower(grid), Stitcher(grid, 1)
    windows = [w for chunk in np.array_split(audio, 7) for w in windower.push(chunk)] + windower.finish()
    parts = [stitcher.add(window.start, window.audio[::4, None]) for window in windows]
    np.testing.assert_allclose(np.concatenate([*parts, stitcher.finish()])[:, 0], audio[::4], rtol=1e-6)


def test_windows_that_disagree_are_joined_without_a_seam():
    stitcher = Stitcher(FrameGrid(100, 4, 100), 1)
    parts = [stitcher.add(start, np.full((100, 1), level, np.float32)) for start, level in ((0, 0), (50, 1), (63, 0))]
    assert np.abs(np.diff(np.concatenate([*parts, stitcher.finish()])[:, 0])).max() < 0.021


@pytest.mark.parametrize("seconds", [0.01, 0.5, 2, 2.013, 5, 10])
def test_scores_span_the_recording_exactly(detector, seconds):
    scores = detector.scores(noise(seconds), 16_000)
    assert scores.boundaries[[0, -1]].tolist() == [0, seconds]
    assert scores.values.shape == (len(scores.boundaries) - 1, 5)
    assert detector.postprocess(scores).boundaries[-1] == seconds


def test_recordings_that_share_batches_get_their_own_scores(detector):
    recordings = [noise(seconds) * gain for seconds, gain in ((0.3, 1), (21, 0.1), (2, 0.5), (3.1, 2))]
    together = detector.members[0].score_streams(np.array_split(audio, 5) for audio in recordings)
    for audio, scores in zip(recordings, together, strict=True):
        np.testing.assert_allclose(scores.values, detector.scores(audio, 16_000).values, atol=1e-5)


def test_a_file_and_its_array_agree(detector, tmp_path):
    stereo = noise(6, 44_100).reshape(-1, 2)
    soundfile.write(tmp_path / "a.wav", stereo, 44_100, "FLOAT")
    np.testing.assert_allclose(
        detector.scores(tmp_path / "a.wav").values, detector.scores(stereo, 44_100).values, atol=1e-5
    )


def test_the_saved_detector_gives_the_runs_test_scores(detector, finished_run, data_file):
    raw = detector.scores(data_file.parent / "test" / "test_00003.wav")
    np.testing.assert_allclose(raw.values, read_scores(finished_run / "scores/raw/test_00003.tsv").values, atol=1e-4)
    smoothed = read_scores(finished_run / "scores/median/test_00003.tsv")
    np.testing.assert_allclose(detector.postprocess(raw, "median").values, smoothed.values, atol=1e-4)
