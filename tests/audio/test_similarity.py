import numpy as np
import pytest
import soundfile
import soxr

from pmam_plugin.audio.similarity import alike_sketches, same_recording, sketch_of

RATE = 16_000
TIME = np.arange(3 * RATE) / RATE


def scene(seed, hum=0.0, call_at=1.0):
    """The same call, over noise that depends on the seed."""
    call = 0.3 * np.sin(2 * np.pi * (900 + 300 * (TIME - call_at)) * (TIME - call_at)) * (abs(TIME - call_at) < 0.2)
    return call + hum * np.sin(2 * np.pi * 50 * TIME) + np.random.default_rng(seed).normal(0, 0.02, len(TIME))


def saved(path, sound, sample_rate=RATE):
    soundfile.write(path, soxr.resample(sound, RATE, sample_rate), sample_rate)
    return path


@pytest.mark.parametrize(
    ("name", "change", "sample_rate"),
    [
        ("lossless.flac", lambda sound: sound, RATE),
        ("lossy.mp3", lambda sound: 0.3 * sound, 44_100),
        ("narrow.ogg", lambda sound: -sound, 8000),
        ("late.wav", lambda sound: np.r_[np.zeros(777), sound], 22_050),
        ("trimmed.wav", lambda sound: sound[3000:-4000], RATE),
        ("noisy.wav", lambda sound: sound + np.random.default_rng(9).normal(0, 0.008, len(sound)), RATE),
    ],
)
def test_a_copy_is_found_whatever_was_done_to_it(tmp_path, name, change, sample_rate):
    originals = [saved(tmp_path / f"{seed}.wav", scene(seed)) for seed in range(6)]
    copy = saved(tmp_path / name, change(scene(4)), sample_rate)
    (candidates,) = alike_sketches([sketch_of(copy)], list(map(sketch_of, originals)))
    assert candidates[0] == 4
    assert same_recording(copy, originals[4])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (scene(0), scene(1)),
        (scene(0, hum=0.5), scene(1, hum=0.5)),
        (scene(0), scene(0, call_at=2)),
        (np.sin(2 * np.pi * 300 * TIME) / 2, np.sin(2 * np.pi * 301 * TIME) / 2),
        (scene(0), 0 * TIME),
        (np.tile(scene(0), 8), np.r_[np.tile(scene(0), 4), np.tile(scene(1), 4)]),
    ],
    ids=["same call", "same hum", "same background", "near tones", "silence", "same opening"],
)
def test_recordings_that_only_share_something_are_not_copies(tmp_path, first, second):
    assert not same_recording(saved(tmp_path / "a.wav", first), saved(tmp_path / "b.wav", second))


def test_a_shared_name_allows_a_rougher_copy_but_proves_nothing(tmp_path):
    for folder in "abc":
        (tmp_path / folder).mkdir()
    original = saved(tmp_path / "a/001.wav", scene(0))
    rough = scene(0) + np.random.default_rng(9).normal(0, 0.04, len(TIME))
    assert same_recording(saved(tmp_path / "b/001.wav", rough), original)
    assert not same_recording(saved(tmp_path / "c/001.wav", scene(1)), original)
