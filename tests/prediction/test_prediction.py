import itertools

import numpy as np
import pytest
import soundfile
from conftest import noise, write_tone

from pmam_plugin import Detector, prediction
from pmam_plugin.audio.finding import AudioFolder, name_inputs
from pmam_plugin.corpus.annotations import Annotations
from pmam_plugin.corpus.labels import read_strong
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.scores import Scores, read_scores
from pmam_plugin.prediction.streams import FilterStream, Postprocessing, ScoreStream, Stream


@pytest.fixture(scope="module")
def recording(data_file):
    clips = sorted((data_file.parent / "test").iterdir())
    return np.concatenate([soundfile.read(clip, dtype="float32")[0] for clip in clips])[:-123]


@pytest.fixture(scope="module")
def busy(detector, recording):
    """With thresholds in the middle of its scores, so that it finds many events."""
    middles = dict(zip(detector.classes, np.median(detector.scores(recording, 16_000).values, 0).tolist(), strict=True))
    filters = {"sebb": Filter.checked("sebb", {"merge_abs": 1e-4}), "median": Filter.checked("median")}
    chosen = {name: Postprocessing(dict.fromkeys(middles, one), middles) for name, one in filters.items()}
    return Detector(detector.members, chosen)


def spans(events):
    return [(round(event.onset, 6), round(event.offset, 6), event.label) for event in sorted(events)]


@pytest.mark.parametrize("method", ["median", "sebb", "segments"])
def test_filtering_in_blocks_equals_filtering_the_whole(method):
    rng = np.random.default_rng(0)
    values = np.repeat(rng.random((150, 2)) ** 3, 20, 0) + rng.random((3000, 2)) * 0.05
    raw = Scores(np.minimum(np.arange(3001) * 1024, 3_071_500) / 16_000, values, ("a", "b"))
    filters = dict.fromkeys(raw.classes, Filter.checked(method))
    stream, cuts = FilterStream(filters, block=25, context=40), raw.boundaries[[0, 7, 7, 900, 1400, 2999, 3000]]
    parts = [raw.between(start, stop) for start, stop in itertools.pairwise(cuts)]
    blocks = [block for part in parts for block in stream.push(part, last=part is parts[-1])]
    actual, expected = Scores.joined(blocks), postprocess({"x": raw}, filters)["x"]
    assert len(blocks) > 5
    for name in raw.classes:
        np.testing.assert_allclose(
            actual.track(name).integral(raw.boundaries), expected.track(name).integral(raw.boundaries), atol=1e-6
        )


@pytest.mark.parametrize("size", [160, 7001, 10**6])
def test_live_audio_gives_the_files_events_within_the_stated_delay(busy, recording, size):
    stream, events = busy.stream(16_000), []
    for start in range(0, len(recording), size):
        ended = stream.push(recording[start : start + size]).events
        assert all(start / 16_000 - event.offset <= stream.delay for event in ended)
        events += ended
    last = stream.finish().events
    assert all(len(recording) / 16_000 - event.offset <= stream.delay < 4 for event in last)
    assert len(events) > 10
    assert spans(events + last) == spans(busy.events(recording, 16_000, "median"))
    with pytest.raises(InputError, match="finished"):
        stream.push(recording)


def test_events_that_cross_blocks_stay_whole(busy, recording):
    chosen = busy.chosen("sebb")
    stream = Stream(ScoreStream(busy.members, 16_000), chosen, block=1, context=30)
    raw, events = stream.push(recording, last=True)
    assert spans(events) == spans(postprocess({"x": raw}, chosen.filters)["x"].events(chosen.thresholds))
    assert all(chosen.thresholds[event.label] < event.confidence <= 1 for event in events)


def test_a_stream_holds_no_more_after_an_hour_than_after_a_minute():
    stream, held = FilterStream({"a": Filter.checked("median")}, block=20, context=5), []
    for second in range(0, 3600, 10):
        stream.push(Scores(np.arange(second, second + 10.1, 0.5), np.zeros((20, 1)), ("a",)))
        held.append(sum(len(part.values) for part in stream.held))
    assert max(held) == max(held[:7])


@pytest.mark.parametrize(
    ("name", "rate", "channels", "seconds"),
    [("a.wav", 8000, 1, 0.05), ("a.flac", 44_100, 6, 3.14159), ("a.ogg", 48_000, 2, 5), ("a.mp3", 22_050, 1, 10)],
)
def test_scores_end_where_any_file_does(detector, tmp_path, name, rate, channels, seconds):
    scores = detector.scores(write_tone(tmp_path / name, seconds, rate, channels=channels))
    assert scores.boundaries[[0, -1]].tolist() == [0, round(seconds * rate) / rate]
    assert (np.diff(scores.boundaries) > 0).all()


def test_integer_arrays_are_scaled_and_doubtful_arrays_refused(detector):
    pcm = (noise(1) * 32768).astype(np.int16)
    np.testing.assert_allclose(
        detector.scores(pcm, 16_000).values, detector.scores(pcm / 32768, 16_000).values, atol=1e-6
    )
    doubtful = {
        "channels last": np.zeros((2, 500)),
        "empty": np.zeros(0),
        "NaN": np.full(9, np.nan),
        "type": np.zeros(9, int),
    }
    for cause, audio in doubtful.items():
        with pytest.raises(InputError, match=cause):
            detector.scores(audio, 16_000)
    with pytest.raises(InputError, match="sample rate of 16 Hz"):
        detector.scores(pcm, 16)


def test_every_output_holds_the_same_events(busy, recording, tmp_path):
    path = tmp_path / "in" / "=é $x$.wav"
    path.parent.mkdir()
    soundfile.write(path, recording, 16_000, "FLOAT")
    assert prediction.predict(busy, [path.parent], tmp_path / "out", formats=["audacity", "raven", "plots"]) == {}
    expected = spans(busy.predict(path.parent)[path.name])
    assert len(expected) > 5
    assert spans(read_strong(tmp_path / "out/events.tsv")[path.name]) == expected
    assert "\n=" not in (tmp_path / "out/events.tsv").read_text()
    for folder in ("audacity", "raven"):
        annotations = Annotations(AudioFolder(path.parent, any_depth=True))
        annotations.read([tmp_path / "out" / folder])
        assert spans(annotations.events[path]) == expected
    np.testing.assert_allclose(
        read_scores(tmp_path / "out/scores/=é $x$.tsv").values, busy.scores(path).values, atol=1e-6
    )
    assert (tmp_path / "out/plots/=é $x$.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_file_is_reported_and_the_rest_finish(finished_run, tmp_path, pmam):
    for name in ("a.wav", "b.wav", "d.wav"):
        write_tone(tmp_path / "in" / name)
    (tmp_path / "in/b.wav").write_bytes((tmp_path / "in/b.wav").read_bytes()[:9000])
    (tmp_path / "in/._a.wav").write_bytes(b"litter")
    soundfile.write(tmp_path / "in/c.wav", np.append(noise(70), np.nan), 16_000, "FLOAT")
    command = ["predict", finished_run, tmp_path / "in", tmp_path / "gone.wav", "--out", tmp_path / "out"]
    printed = pmam(*command, status=1)
    assert all(
        cause in printed for cause in ("b.wav: truncated", "c.wav: holds samples that are NaN", "gone.wav: no such")
    )
    assert sorted(path.name for path in (tmp_path / "out/scores").iterdir()) == ["a.tsv", "d.tsv"]
    assert list(read_strong(tmp_path / "out/events.tsv")) == ["a.wav", "d.wav"]
    assert "already holds something" in pmam(*command, status=1)


def test_inputs_with_the_same_name_keep_apart(tmp_path):
    for name in ("x/a.wav", "y/a.wav", "y/a.flac", "y/A.wav", "y/a.wav.wav"):
        write_tone(tmp_path / name, 0.1)
    found = name_inputs([tmp_path / "x", tmp_path / "y", tmp_path / "x/a.wav"])
    assert len({one.id.casefold() for one in found}) == len({one.name for one in found}) == len(found) == 5
    assert [one[1:] for one in name_inputs([tmp_path / "x/a.wav"])] == [("a.wav", "a")]
