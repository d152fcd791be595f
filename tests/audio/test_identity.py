import shutil

import numpy as np
import pytest
import soundfile
from audio.test_decoding import encode

from pmam_plugin.audio import identity
from pmam_plugin.audio.identity import LONGEST_READ_WHOLE, recording_identity
from pmam_plugin.errors import InputError

LONG = LONGEST_READ_WHOLE + 100_000


def noise(samples, channels=1, seed=0):
    return np.random.default_rng(seed).integers(-3000, 3000, (samples, channels), np.int16)


def identity_of(path, samples, **options):
    soundfile.write(path, samples, 16_000, **options)
    return recording_identity(path)


@pytest.mark.parametrize(("samples", "channels"), [(5000, 1), (5000, 2), (LONG, 1)])
def test_a_lossless_conversion_is_the_same_recording(tmp_path, samples, channels):
    sound = noise(samples, channels)
    found = {identity_of(tmp_path / f"a.{suffix}", sound) for suffix in ("wav", "flac", "aiff")}
    found.add(identity_of(tmp_path / "deep.flac", sound, subtype="PCM_24"))
    found.add(identity_of(tmp_path / "float.wav", sound / 32768, subtype="FLOAT"))
    assert len(found) == 1
    assert identity_of(tmp_path / "b.wav", noise(samples, channels, seed=1)) not in found
    assert identity_of(tmp_path / "c.wav", sound[:-1]) not in found


@pytest.mark.parametrize("samples", [100_000, LONG])
@pytest.mark.parametrize("offset", [0, 7])
def test_recordings_that_are_silent_but_for_a_moment_differ(tmp_path, samples, offset):
    found = set()
    for moment in (50_000, 50_001, 60_000):
        sound = np.full(samples, offset, np.int16)
        sound[moment] = 900
        found.add(identity_of(tmp_path / f"{moment}.wav", sound))
    assert len(found) == 3


def test_a_lossy_file_is_known_in_another_container(tmp_path):
    first = recording_identity(encode(tmp_path / "a.m4a", "aac"))
    assert recording_identity(encode(tmp_path / "a.mp4", "aac", video_seconds=1)) == first
    assert identity_of(tmp_path / "a.ogg", noise(9000)) != identity_of(tmp_path / "b.ogg", noise(9000, seed=1))


def test_it_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    first = identity_of(tmp_path / "a.wav", noise(5000))
    assert recording_identity(shutil.copy(tmp_path / "a.wav", tmp_path / "b.wav")) == first
    identity._read_memo.cache_clear()  # as in a new process
    with monkeypatch.context() as patch:
        patch.delattr(identity, "open_audio")
        assert recording_identity(tmp_path / "a.wav") == first
    assert identity_of(tmp_path / "a.wav", noise(5001)) != first
    (tmp_path / "a.wav").unlink()
    with pytest.raises(InputError, match="no such file"):
        recording_identity(tmp_path / "a.wav")


def test_identities_never_change(tmp_path):
    short, long = (np.arange(samples).astype(np.int16) for samples in (5000, LONG))
    assert identity_of(tmp_path / "a.wav", short) == "9dd4ff7ee1da9d35f1a7b504"
    assert identity_of(tmp_path / "b.wav", long) == "e6434fa6330b1eb26f8f409c"
