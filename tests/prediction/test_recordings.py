import numpy as np
import pytest
import soundfile
from conftest import noise, write_tone
from detecting import busy_detector, joined_test_clips, spans

from pmam_plugin import prediction
from pmam_plugin.audio.finding import AudioFolder, name_inputs
from pmam_plugin.corpus.annotations import Annotations
from pmam_plugin.corpus.labels import read_strong
from pmam_plugin.evaluation.score_files import read_scores


@pytest.fixture(scope="module")
def recording(data_file):
    return joined_test_clips(data_file)


@pytest.fixture(scope="module")
def busy(detector, recording):
    return busy_detector(detector, recording)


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
    (tmp_path / "in/b.wav").write_bytes(b"no audio at all")
    (tmp_path / "in/._a.wav").write_bytes(b"litter")
    soundfile.write(tmp_path / "in/c.wav", np.append(noise(70), np.nan), 16_000, "FLOAT")
    command = ["predict", finished_run, tmp_path / "in", tmp_path / "gone.wav", "--out", tmp_path / "out"]
    printed = pmam(*command, status=1)
    assert all(cause in printed for cause in ("b.wav: ", "c.wav: holds samples that are NaN", "gone.wav: no such"))
    assert sorted(path.name for path in (tmp_path / "out/scores").iterdir()) == ["a.tsv", "d.tsv"]
    assert list(read_strong(tmp_path / "out/events.tsv")) == ["a.wav", "d.wav"]
    assert "already holds something" in pmam(*command, status=1)


def test_inputs_with_the_same_name_keep_apart(tmp_path):
    for name in ("x/a.wav", "y/a.wav", "y/a.flac", "y/A.wav", "y/a.wav.wav"):
        write_tone(tmp_path / name, 0.1)
    found = name_inputs([tmp_path / "x", tmp_path / "y", tmp_path / "x/a.wav"])
    assert len({one.id.casefold() for one in found}) == len({one.name for one in found}) == len(found) == 5
    assert [one[1:] for one in name_inputs([tmp_path / "x/a.wav"])] == [("a.wav", "a")]
