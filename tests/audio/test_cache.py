import hashlib
import os
import shutil

import numpy as np
import pytest
import soundfile
from conftest import write_tone

from pmam_plugin.audio import cache
from pmam_plugin.audio.cache import cached_audio, release_unused
from pmam_plugin.errors import InputError
from pmam_plugin.files import fingerprint


@pytest.mark.parametrize(
    ("name", "own_rate", "channels"),
    [("a.wav", 8000, 1), ("a.flac", 44_100, 2), ("a.ogg", 48_000, 1), ("a.mp3", 44_100, 2)],
)
def test_every_files_own_sample_rate_is_converted(tmp_path, name, own_rate, channels):
    audio = cached_audio(write_tone(tmp_path / name, 2, own_rate, 1000, channels), 32_000, tmp_path / "cache")
    assert audio.samples == 64_000
    samples = audio.read(0, 64_000)
    assert np.abs(np.fft.rfft(samples)).argmax() == 2000  # 1 kHz in bins of 0.5 Hz
    assert samples.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.06)


@pytest.mark.parametrize(
    ("own_rate", "pitch", "sample_rate"), [(48_000, 20, 200), (200, 20, 16_000), (384_000, 45_000, 500_000)]
)
def test_rumbles_and_bat_calls_keep_their_pitch(tmp_path, own_rate, pitch, sample_rate):
    audio = cached_audio(write_tone(tmp_path / "a.wav", 1, own_rate, pitch), sample_rate, tmp_path)
    assert audio.samples == sample_rate
    assert np.abs(np.fft.rfft(audio.read(0, sample_rate))).argmax() == pitch


def test_converting_in_blocks_gives_the_samples_and_digest_of_converting_at_once(tmp_path, monkeypatch):
    sound = np.random.default_rng(0).normal(0, 0.01, 9000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", sound, 16_000, "FLOAT")
    monkeypatch.setattr(cache, "BLOCK_SAMPLES", 1000)
    audio = cached_audio(tmp_path / "a.wav", 16_000, tmp_path)
    scale = float(np.abs(sound).max()) / 32767
    pcm = np.rint(sound / scale).astype("<i2")
    assert audio.digest == fingerprint(hashlib.sha256(pcm.data).hexdigest(), scale)
    np.testing.assert_array_equal(np.concatenate(list(audio.blocks())), pcm * np.float32(scale))
    assert (len(audio.read(8990, 9500)), len(audio.read(9500, 9600))) == (10, 0)


def test_excerpts_are_stored_end_to_end_in_an_entry_of_their_own(tmp_path):
    path = write_tone(tmp_path / "a.wav", 3, pitch=777)
    whole = cached_audio(path, 16_000, tmp_path)
    parts = cached_audio(path, 16_000, tmp_path, [(0.5, 1), (2.5, 3.5)])
    expected = np.concatenate([whole.read(8000, 16_000), whole.read(40_000, 48_000), np.zeros(8000)])
    np.testing.assert_allclose(parts.read(0, parts.samples), expected, atol=1e-4)


def test_the_cache_converts_once_and_notices_a_change_of_equal_size_and_date(tmp_path):
    path = write_tone(tmp_path / "a.wav")
    first = cached_audio(path, 16_000, tmp_path / "cache")
    written = first.file.stat()
    assert cached_audio(path, 16_000, tmp_path / "cache") == first
    assert first.file.stat().st_ino == written.st_ino
    before = path.stat()
    write_tone(path, pitch=500)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_audio(path, 16_000, tmp_path / "cache").digest != first.digest


def test_a_recording_that_was_moved_or_copied_has_the_same_entry(tmp_path):
    first = cached_audio(write_tone(tmp_path / "a.wav"), 16_000, tmp_path)
    assert cached_audio(shutil.copy(tmp_path / "a.wav", tmp_path / "b.wav"), 16_000, tmp_path) == first


def test_what_a_run_no_longer_uses_is_deleted_unless_another_run_uses_it(tmp_path):
    path = write_tone(tmp_path / "a.wav", 3)
    dropped, shared, kept, new = (cached_audio(path, 16_000, tmp_path, [(n / 2, 2.5)]) for n in range(4))
    release_unused(tmp_path, tmp_path / "run", [dropped, shared, kept])
    release_unused(tmp_path, tmp_path / "other", [shared])
    release_unused(tmp_path, tmp_path / "run", [kept, new])
    assert set(tmp_path.rglob("*.pcm")) == {shared.file, kept.file, new.file}


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:500],
        lambda content: content[:9000] + bytes(100) + content[9100:],
        lambda content: content[:-100] + bytes(100),
        lambda content: content.replace(b'"scale": 1', b'"scale": 2'),
    ],
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    path = write_tone(tmp_path / "a.wav")
    entry = cached_audio(path, 16_000, tmp_path)
    sound = entry.file.read_bytes()
    assert damage(sound) != sound
    entry.file.write_bytes(damage(sound))
    assert cached_audio(path, 16_000, tmp_path) == entry
    assert entry.file.read_bytes() == sound


def test_an_entry_that_is_cut_off_in_use_is_not_read_as_sound(tmp_path):
    entry = cached_audio(write_tone(tmp_path / "a.wav"), 16_000, tmp_path)
    os.truncate(entry.file, 100)
    with pytest.raises(InputError, match="cut off while in use"):
        entry.read(0, 1000)
