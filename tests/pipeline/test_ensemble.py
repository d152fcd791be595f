import shutil

import numpy as np
import pytest
from conftest import edited_data, noise, quick_config, quick_crnn, results_of, tiny_model

from pmam_plugin import Detector, pipeline
from pmam_plugin.config import load_config
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.score_files import read_scores
from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.evaluation.tuning import choose_weights
from pmam_plugin.pipeline.stages import score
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
    settings += ["--set", "selection.ensemble=mean"]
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


def test_self_training_takes_its_labels_from_an_ensemble(finished_run, crnn_run, data_file, tmp_path):
    members = [Detector.load(run, "cpu", "fp32") for run in (finished_run, crnn_run)]
    both = Detector([detector.members[0] for detector in members], members[0].postprocessing)
    both.save(tmp_path / "both")
    data = edited_data(data_file, tmp_path / "data.yaml", without=["synth_val", "test"])
    settings = ["pretrain.iterations=0", "model.frame_length=0.08", f"finetune.self_training_from={tmp_path / 'both'}"]
    results = pipeline.run(quick_config(*settings, "finetune.full.epochs=0"), data, tmp_path / "run")
    assert list(results["timings"]) == ["initial", "pseudo-strong", "finetune-head", "detector"]
    stored = ShardedArrays(next(tmp_path.glob("run/stages/pseudo-strong-*")), "pseudo").read([21])[0]
    expected = both.scores(data_file.parent / "unlabeled/unlabeled_00001.wav").values
    assert stored.shape == (25, 5)
    assert np.minimum(abs(stored.numpy() - expected[::2]), abs(stored.numpy() - expected[1::2])).max() < 0.003
    with pytest.raises(InputError, match="does not know Bark"):
        pipeline.run(quick_config(*settings, f"classes={[*results['classes'], 'Bark']}"), data, tmp_path / "other")


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_an_ensemble_is_selected_as_its_members_were(finished_run, data_file, tmp_path, is_from_an_earlier_release):
    member = shutil.copytree(finished_run, tmp_path / "member")
    pipeline.run(quick_config("selection={threshold: 0.125, threshold_weight: 1000000}"), data_file, member)
    (member / ("model/tuning.json" if is_from_an_earlier_release else "results.json")).unlink()
    config = load_config("pmam", ["postprocess.median.fixed={}", "postprocess.sebb.tune=false", "runtime.gpus=0"])
    pipeline.ensemble([member, member], config, data_file, tmp_path / "both")
    thresholds = Detector.load(tmp_path / "both").chosen().thresholds
    assert list(thresholds.values()) == pytest.approx([0.125] * 5, abs=1e-3)


def test_a_weighted_product_is_the_same_in_the_test_and_in_prediction(
    finished_run, crnn_run, data_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(score, "choose_weights", lambda *_: [0.25, 0.75])
    pipeline.ensemble([crnn_run, finished_run], quick_config(), data_file, tmp_path)
    fine, coarse = (read_scores(run / "scores/raw/test_00003.tsv") for run in (finished_run, crnn_run))
    expected = fine.values**0.25 * (2 * average([fine, coarse]).values - fine.values) ** 0.75
    np.testing.assert_allclose(read_scores(tmp_path / "scores/raw/test_00003.tsv").values, expected, atol=1e-4)
    predicted = Detector.load(tmp_path, "cpu", "fp32").scores(data_file.parent / "test/test_00003.wav")
    np.testing.assert_allclose(predicted.values, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("best", "expected"), [([1, 0], [1, 0]), ([0, 1], [0, 1]), ([0.5, 0.5], [0.5, 0.5]), ([0.7, 0.3], [2 / 3, 1 / 3])]
)
def test_validation_weighs_the_members_down_to_none(best, expected):
    assert choose_weights(2, lambda weights: -abs(weights[0] - best[0])) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("weights", [[0.5, 0.5], [0, 1]])
def test_a_partner_trains_in_the_same_run_and_is_kept_only_with_a_weight(data_file, tmp_path, monkeypatch, weights):
    monkeypatch.setattr(score, "choose_weights", lambda *_: weights)
    data = edited_data(data_file, tmp_path / "data.yaml", channel=1)
    partner = "partner={extends: demo, model: {width: 32, frame_length: 0.08}, pretrain: {iterations: 0}}"
    config = load_config(
        "demo", ["pretrain.iterations=0", "report=false", "runtime.gpus=0", partner], fast_dev_run=True
    )
    results = pipeline.run(config, data, tmp_path / "run")
    assert {"finetune-full", "partner-finetune-full"} <= results["timings"].keys()
    detector = Detector.load(tmp_path / "run")
    assert [member.model.trunk.settings.width for member in detector.members] == [64, 32][not weights[0] :]
    assert detector.channel == 1
    assert (
        pipeline.run(load_config(tmp_path / "run/config.yaml"), data, tmp_path / "run")["stages"] == results["stages"]
    )
