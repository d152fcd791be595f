import json

import numpy as np
import pytest
import soundfile
import torch
from conftest import noise, quick_crnn, write_tone

from pmam_plugin import Detector, InputError
from pmam_plugin.labelling import suggest
from pmam_plugin.labelling.examples import read_examples
from pmam_plugin.labelling.features import FeatureExtractor
from pmam_plugin.labelling.segments import excerpts_of
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.prediction import Scorer


def write_tones(path, seconds, pitches, rate=16_000):
    """Noise, with a tone of half a second at each onset."""
    audio = noise(seconds, rate) / 10
    for onset, pitch in pitches.items():
        audio[round(onset * rate) :][: rate // 2] += 0.4 * np.sin(2 * np.pi * pitch * np.arange(rate // 2) / rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate)
    return path


@pytest.fixture
def night(tmp_path):
    return write_tones(tmp_path / "audio/night.wav", 30, {4: 400, 10: 3000, 19: 400, 25: 3000})


@pytest.mark.parametrize(("pitch", "onsets"), [(400, {3, 18}), (3000, {9, 24})])
def test_the_stretches_with_the_examples_sound_come_first(finished_run, night, tmp_path, pitch, onsets):
    example = write_tones(tmp_path / "call.flac", 0.5, {0: pitch}, rate=22_050)
    found = suggest(finished_run, night.parent, tmp_path / "out", like=example, minutes=0.1, seconds=3)
    assert {one.onset for one in found} == onsets


def test_the_command_names_the_nearest_example_and_does_not_search_the_examples(finished_run, night, tmp_path, pmam):
    examples, out = night.parent / "examples", tmp_path / "out"
    write_tones(examples / "low.wav", 0.5, {0: 400})
    write_tones(examples / "high.wav", 0.5, {0: 3000})
    pmam("suggest", finished_run, night.parent, "--like", examples, "--seconds", 3, "--out", out)
    found = json.loads((out / "suggestions.json").read_text())["stretches"]
    assert {one["filename"] for one in found} == {"night.wav"}
    reasons = {one["onset"]: one["reason"] for one in found[:4]}
    assert reasons == {3: "Like low.wav", 9: "Like high.wav", 18: "Like low.wav", 24: "Like high.wav"}


def test_likeness_is_the_best_cosine_as_a_mean_over_the_networks(detector, night, tmp_path):
    torch.manual_seed(0)
    other = Scorer(add_heads(build_trunk(quick_crnn("crnn").model, 2), detector.classes).eval())
    both = Detector([*detector.members, other], detector.postprocessing)
    write_tones(tmp_path / "examples/low.wav", 0.5, {0: 400})
    write_tones(tmp_path / "examples/longer_than_a_clip.wav", 2.9, {1: 3000})
    examples = read_examples(tmp_path / "examples", 3, None)
    excerpts = excerpts_of(night, [(3, 12)], 3)
    extractor = FeatureExtractor(both.members[0].model.trunk, both).seeking(examples)

    expected = np.zeros((3, 2))
    for trunk, sought in zip(extractor.trunks, extractor.sought, strict=True):
        for row, segment in enumerate(FeatureExtractor(trunk).extract(excerpts, "")):
            for column, example in enumerate(sought):
                cosines = [torch.cosine_similarity(one.float(), example, 0).item() for one in segment.embeddings]
                expected[row, column] += max(cosines) / 2
    np.testing.assert_allclose([one.likeness for one in extractor.extract(excerpts, "")], expected, atol=2e-3)


def test_an_example_lies_in_noise_as_loud_as_its_own_background(tmp_path):
    (example,) = read_examples(write_tones(tmp_path / "a.wav", 0.5, {0: 400}), 3, None)
    audio, span = example.in_noise(1.5)
    assert span == (0.5, 1)
    np.testing.assert_array_equal(audio[8000:16_000], example.samples)
    assert audio[:8000].std() == pytest.approx(noise(0.5).std() / 10, rel=0.25)


def test_the_runs_channel_is_taken_from_an_example_that_has_several(tmp_path):
    sound = noise(0.5)
    soundfile.write(tmp_path / "mono.wav", sound, 16_000, "FLOAT")
    soundfile.write(tmp_path / "stereo.wav", np.stack([sound[::-1], sound], 1), 16_000, "FLOAT")
    np.testing.assert_array_equal([one.samples for one in read_examples(tmp_path, 3, 2)], [sound, sound])


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ("empty", "empty: holds no audio files"),
        ("missing", "missing: no such file"),
        ("long", r"song\.wav: lasts 3\.50 s, and an example must fit in a stretch of 3\.00 s"),
        ("silent.wav", r"silent\.wav: is silent"),
        ("broken.wav", r"broken\.wav: "),
    ],
)
def test_a_bad_example_is_refused_before_the_search(finished_run, night, tmp_path, monkeypatch, like, message):
    (tmp_path / "empty").mkdir()
    write_tone(tmp_path / "long/song.wav", 3.5)
    write_tone(tmp_path / "silent.wav", 1, pitch=0)
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    monkeypatch.delattr(FeatureExtractor, "extract")
    with pytest.raises(InputError, match=message):
        suggest(finished_run, night.parent, tmp_path / "out", like=tmp_path / like, seconds=3)
    assert not (tmp_path / "out").exists()
