import numpy as np
import pytest
from conftest import noise, quick_crnn, results_of, tiny_model

from pmam_plugin import Detector, pipeline
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores, average, read_scores
from pmam_plugin.prediction import Scorer


@pytest.fixture(scope="module")
def crnn_run(data_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("crnn")
    pipeline.run(quick_crnn("baseline", "model.feature_norm=position"), data_file, out)
    return out


def test_a_crnn_run_scores_as_its_saved_model_does(crnn_run, data_file):
    raw = Detector.load(crnn_run, "cpu", "fp32").scores(data_file.parent / "test" / "test_00003.wav")
    np.testing.assert_allclose(raw.values, read_scores(crnn_run / "scores/raw/test_00003.tsv").values, atol=1e-3)
    assert raw.end == 2


def test_an_ensemble_is_a_model_like_any_other(finished_run, crnn_run, data_file, tmp_path, pmam):
    settings = ["--set", "runtime.precision=fp32", "--set", "postprocess.sebb.tune=false"]
    assert "11 of 11" in pmam(
        "ensemble", crnn_run, finished_run, "--data", data_file, "--out", tmp_path / "both", *settings
    )
    written = [read_scores(run / "scores/raw/test_00003.tsv") for run in (tmp_path / "both", finished_run, crnn_run)]
    np.testing.assert_allclose(written[0].values, average(written[1:]).values, atol=1e-6)
    assert results_of(tmp_path / "both")["macs"] == results_of(finished_run)["macs"] + results_of(crnn_run)["macs"]

    both, audio = Detector.load(tmp_path / "both", "cpu", "fp32"), noise(7.3, 44_100)
    expected = average([Detector.load(run, "cpu", "fp32").scores(audio, 44_100) for run in (finished_run, crnn_run)])
    stream = both.stream(44_100)
    live = Scores.joined([*(stream.push(chunk).scores for chunk in np.array_split(audio, 30)), stream.finish().scores])
    np.testing.assert_allclose(live.values, expected.values, atol=1e-4)
    pmam("predict", tmp_path / "both", data_file.parent / "test/test_00003.wav", "--out", tmp_path / "found")
    with pytest.raises(InputError, match="same classes"):
        Detector([*both.members, Scorer(tiny_model())])
