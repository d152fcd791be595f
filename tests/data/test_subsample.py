from dataclasses import replace

import numpy as np
import pytest
import soundfile
from conftest import edited_data, noise, quick_config

from pmam_plugin import pipeline
from pmam_plugin.corpus.corpus import Recording
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.subsample import cap_unlabelled, with_short_held_out
from pmam_plugin.evaluation.score_files import read_scores
from pmam_plugin.labels.desed import write_timed
from pmam_plugin.labels.events import Event, TimedLabels, gaps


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


def partly_annotated(data_file, split, seed):
    """Ten recordings of an hour, each with three annotated stretches that hold an event. One ends with its file."""
    rng = np.random.default_rng(seed)
    recordings = []
    for number in range(10):
        onsets = [*sorted(rng.uniform([0, 1800], [1700, 3500]).round(3).tolist()), 3597.5]
        events = tuple(Event(onset + 1, onset + 2.5, "a") for onset in onsets)
        unjudged = TimedLabels(annotated=[(onset, onset + 3) for onset in onsets]).unjudged(3600.5)
        recordings.append(Recording(str(number), data_file / str(number), 3600.5, events, unjudged=unjudged))
    corpus = load_corpus(data_file)
    return replace(corpus, splits={split: replace(corpus.splits[split], recordings=tuple(recordings))})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("split", ["strong", "test"])
def test_hours_around_a_few_annotated_stretches_shrink_and_every_label_keeps_its_audio(data_file, split, seed):
    corpus = partly_annotated(data_file, split, seed)
    short = with_short_held_out(cap_unlabelled(corpus, 0.1, 2.56, seed))
    assert with_short_held_out(short) == short
    assert 300 < sum(recording.duration for recording in short.splits[split].recordings) < 600
    for whole, part in zip(corpus.splits[split].recordings, short.splits[split].recordings, strict=True):
        assert part.id == whole.id + (".judged" if split == "test" else "")
        assert part.duration == pytest.approx(np.diff(part.excerpts).sum())
        before, after = ([*(e[:2] for e in r.events), *gaps(r.unjudged, r.duration)] for r in (whole, part))
        in_file = [(part.time_in_file(onset), part.time_in_file(onset) + offset - onset) for onset, offset in after]
        np.testing.assert_allclose(in_file, before, atol=1e-5)


def test_a_run_scores_and_reports_the_judged_parts_of_a_long_test(data_file, tmp_path, monkeypatch):
    monkeypatch.setattr("pmam_plugin.data.subsample.MOST_UNJUDGED_HOURS", 0.01)
    (tmp_path / "long").mkdir()
    soundfile.write(tmp_path / "long/night.wav", noise(120), 16_000)
    label = load_corpus(data_file).classes[0]
    table = tmp_path / "long.tsv"
    write_timed(table, {"night.wav": TimedLabels([Event(101, 102, label)], annotated=[(100, 103)])})
    data = edited_data(
        data_file, tmp_path / "data.yaml", without=["test"], test_folder=tmp_path / "long", test_tsv=table
    )
    pipeline.run(quick_config("pretrain.iterations=0", "report=true"), data, tmp_path / "run")
    (scores,) = tmp_path.glob("run/scores/median/*")
    assert (scores.name, read_scores(scores).end) == ("night.judged.tsv", 13)
    assert "101.00 to 102.00&nbsp;s" in (tmp_path / "run/report.html").read_text()
