import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from conftest import ROOT, noise, write_tone
from detecting import spans

import pmam_plugin
from pmam_plugin import Detector, InputError
from pmam_plugin.evaluation.score_files import read_scores
from pmam_plugin.prediction import Scorer


@pytest.mark.parametrize("seconds", [0.01, 0.5, 2, 2.013, 5, 10])
def test_scores_span_the_recording_exactly(detector, seconds):
    scores = detector.scores(noise(seconds), 16_000)
    assert scores.boundaries[[0, -1]].tolist() == [0, seconds]
    assert scores.values.shape == (len(scores.boundaries) - 1, 5)
    assert detector.postprocess(scores).boundaries[-1] == seconds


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


def test_the_overlap_is_stored_and_a_detector_stored_without_one_keeps_a_half(detector, tmp_path):
    member = detector.members[0]
    abutting = replace(member, decode=member.decode.model_copy(update={"overlap": 0.0}))
    Detector([abutting], detector.postprocessing).save(str(tmp_path))
    audio = noise(6) * np.linspace(0, 1, 96_000, dtype=np.float32)
    each_alone = np.concatenate([detector.scores(clip, 16_000).values for clip in audio.reshape(3, -1)])
    loaded = Detector.load(str(tmp_path), "cpu", "fp32")
    np.testing.assert_allclose(loaded.scores(audio, 16_000).values, each_alone, atol=1e-5)
    assert Detector.load(ROOT / "tests/stored/format-1/crnn").members[0].decode.overlap == 0.5


def test_short_files_fill_whole_batches(detector, tmp_path, monkeypatch):
    for number in range(19):
        write_tone(tmp_path / f"{number:02}.wav", 0.5 + number / 20, pitch=300 + 200 * number)
    sizes = []
    score_windows = Scorer.score_windows
    monkeypatch.setattr(Scorer, "score_windows", lambda s, found: sizes.append(len(found)) or score_windows(s, found))
    together = detector.predict(str(tmp_path))
    assert sizes == [8, 8, 3]
    assert any(together.values())
    assert all(spans(events) == spans(detector.events(tmp_path / name)) for name, events in together.items())


def test_an_unknown_precision_is_refused_on_loading(finished_run):
    with pytest.raises(InputError, match="precision is one of"):
        Detector.load(finished_run, precision="half")


def test_loading_leaves_the_allocator_alone(finished_run, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("libc was called"))
    Detector.load(finished_run, "cpu")


def test_every_export_of_the_package_is_there():
    assert all(getattr(pmam_plugin, name) and name in dir(pmam_plugin) for name in pmam_plugin.__all__)
    assert not hasattr(pmam_plugin, "Detecter")


def test_the_docs_programs_run(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run / "model", "run/model")
    shutil.copy(write_tone(tmp_path / "recordings/dawn.flac", 3), tmp_path)
    names = {"samples": noise(3, 48_000), "microphone": np.array_split(noise(3, 48_000), 9)}
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/prediction.md").read_text(), re.DOTALL)
    for program in programs[:2]:  # the last is for ONNX, and has a test of its own
        exec(program, names)
    assert names["boxes"].end == names["scores"].end == 3
    assert names["stream"].ongoing == []
