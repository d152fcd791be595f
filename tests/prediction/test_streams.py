import itertools

import numpy as np
import pytest
from detecting import busy_detector, joined_test_clips, spans

from pmam_plugin import InputError
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.prediction.streams import FilterStream, ScoreStream, Stream
from pmam_plugin.prediction.windows import Engine


@pytest.fixture(scope="module")
def recording(data_file):
    return joined_test_clips(data_file)


@pytest.fixture(scope="module")
def busy(detector, recording):
    return busy_detector(detector, recording)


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
    stream = Stream(ScoreStream(busy.engines(), 16_000), chosen, block=1, context=30)
    raw, events = stream.push(recording, last=True)
    assert spans(events) == spans(postprocess({"x": raw}, chosen.filters)["x"].events(chosen.thresholds))
    assert all(chosen.thresholds[event.label] < event.confidence <= 1 for event in events)


def test_a_stream_holds_no_more_after_an_hour_than_after_a_minute():
    stream, held = FilterStream({"a": Filter.checked("median")}, block=20, context=5), []
    for second in range(0, 3600, 10):
        stream.push(Scores(np.arange(second, second + 10.1, 0.5), np.zeros((20, 1)), ("a",)))
        held.append(sum(len(part.values) for part in stream.held))
    assert max(held) == max(held[:7])


def test_chunks_with_their_channels_first_are_refused_and_short_ones_are_not(busy):
    stream = busy.stream(16_000)
    for shape in ((1, 512), (2, 160)):
        with pytest.raises(InputError, match="channels last"):
            stream.push(np.zeros(shape))
    for shape in ((1, 2), (0, 2), (15_996, 32), (3, 32)):
        assert not len(stream.push(np.zeros(shape)).scores.values)
    assert stream.finish().scores.end == 1


@pytest.mark.parametrize(("source_rate", "model_rate"), [(48_000, 250), (44_100, 1000), (8000, 16_000), (1000, 32_000)])
def test_scores_are_final_within_the_stated_delay_at_any_rates(source_rate, model_rate):
    engine = Engine(lambda windows: (np.zeros((10, 1)) for _ in windows), FrameGrid(model_rate, 5, 10), ("a",), 0, 8)
    stream = ScoreStream([engine], source_rate)
    step = round(source_rate * stream.delay / 40)
    for number in range(1, 120):
        assert number * step / source_rate - stream.push(np.zeros(step)).end <= stream.delay


@pytest.mark.parametrize("method", ["median", "sebb", "segments"])
def test_skipping_the_classes_under_their_thresholds_loses_no_event(method):
    rng = np.random.default_rng(1)
    values = np.repeat(rng.random((100, 4)) ** 8, 10, 0).astype(np.float32)
    raw = Scores(np.arange(1001) / 10, values, tuple("abcd"))
    filters, thresholds = dict.fromkeys(raw.classes, Filter.checked(method)), dict.fromkeys(raw.classes, 0.5)
    plain, skipping = (FilterStream(filters, 2, 1, thresholds=one).push(raw, last=True) for one in (None, thresholds))
    assert {len(block.classes) for block in skipping} >= {0, 1, 2}
    assert [block.events(thresholds) for block in skipping] == [block.events(thresholds) for block in plain]
