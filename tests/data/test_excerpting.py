from dataclasses import replace

import numpy as np
import pytest
import soundfile
from conftest import quick_config

from pmam_plugin import pipeline
from pmam_plugin.corpus.contents import Recording
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.excerpting import cap_unlabelled


def with_durations(data_file, durations):
    corpus = load_corpus(data_file)
    recordings = tuple(Recording(str(n), data_file / str(n), seconds) for n, seconds in enumerate(durations))
    return replace(corpus, splits={"unlabeled": replace(corpus.splits["unlabeled"], recordings=recordings)})


def test_five_hundred_hours_give_the_stated_hours_from_every_recording(data_file):
    corpus = with_durations(data_file, [3600] * 500)
    capped = cap_unlabelled(corpus, 5, 10, seed=0)
    excerpts = np.array([recording.excerpts[:2] for recording in capped.splits["unlabeled"].recordings])
    assert sum(len(recording.excerpts) for recording in capped.splits["unlabeled"].recordings) == 1800
    assert excerpts.shape == (500, 2, 2)
    assert (np.diff(excerpts.reshape(500, -1)) >= 0).all()
    assert (np.diff(excerpts) == 10).all()
    assert 0 <= excerpts.min() < excerpts.max() <= 3600
    assert capped == cap_unlabelled(corpus, 5, 10, seed=0) != cap_unlabelled(corpus, 5, 10, seed=1)


def test_short_recordings_are_taken_whole_and_a_small_corpus_is_left_alone(data_file):
    corpus = with_durations(data_file, [2, 10.3] * 360)
    recordings = cap_unlabelled(corpus, 1, 10, seed=0).splits["unlabeled"].recordings
    assert len(recordings) == 360
    assert not any(recording.excerpts for recording in recordings)
    assert cap_unlabelled(corpus, 2, 10, seed=0) == cap_unlabelled(corpus, None, 10, seed=0) == corpus


def test_a_run_converts_and_hears_only_the_sample(tmp_path, monkeypatch):
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 120 * 16_000) * np.sin(np.arange(120 * 16_000) / 3000) ** 4
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/long.flac", sound, 16_000)
    (tmp_path / "data.yaml").write_text("data: {unlabeled_folder: audio, audio_max_len: 2}")
    get_batch, starts = Clips.__getitem__, set()

    def checked_batch(clips, positions):
        batch = get_batch(clips, positions)
        for audio, clip in zip(batch.audio, (clips.clips[position] for position in positions), strict=True):
            start = round(clips.seconds_in_file(clip.recording, clip.start) * 16_000)
            np.testing.assert_allclose(audio, sound[start : start + 32_000], atol=1e-3)
            starts.add(start)
        return batch

    monkeypatch.setattr(Clips, "__getitem__", checked_batch)
    settings = ["max_unlabelled_hours=0.0034", "pretrain.iterations=1", f"runtime.cache_dir={tmp_path / 'cache'}"]
    pipeline.run(quick_config(*settings), tmp_path / "data.yaml", tmp_path / "run")
    assert sorted(start // (20 * 16_000) for start in starts) == [0, 1, 2, 3, 4, 5]
    cached = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert cached == pytest.approx(12 * 16_000 * 2, rel=0.02)
