import shutil

import numpy as np
import pytest
import soundfile
from conftest import edited_data, noise, quick_config, quick_crnn, results_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pmam_plugin import Detector, pipeline
from pmam_plugin.config import load_config
from pmam_plugin.demo import make_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.evaluate import evaluate_scores


def test_a_run_writes_its_model_scores_results_and_logs(finished_run, data_file):
    results = results_of(finished_run)
    assert {path.suffix for path in (finished_run / "model").iterdir()} == {".json", ".safetensors"}
    assert [len(list((finished_run / "scores" / kind).iterdir())) for kind in ("raw", "median", "sebb")] == [11] * 3
    assert len(results["prototypes"]) == 2
    for method in ("median", "sebb"):
        again = evaluate_scores(finished_run / "scores" / method, data_file.parent / "test.tsv")
        for name in ("psds1", "psds2", "collar_f1", "intersection_f1", "segment_f1", "coverage"):
            assert again[name] == results["test"][method][name]
    logged = {
        tag
        for log in (finished_run / "logs").iterdir()
        for tag in EventAccumulator(str(log)).Reload().Tags()["scalars"]
    }
    assert {"prototypes/alive", "train/masked", "train/consistency", "validation/teacher"} <= logged


def test_bad_test_audio_is_found_before_any_training(data_file, tmp_path):
    copy = shutil.copytree(data_file.parent, tmp_path / "data")
    soundfile.write(copy / "test" / "test_00002.wav", np.full(32_000, np.inf), 16_000, "FLOAT")
    with pytest.raises(InputError, match=r"test_00002\.wav"):
        pipeline.run(quick_config(), copy / "data.yaml", tmp_path / "run")
    assert not list((tmp_path / "run" / "stages").glob("pr*"))


def test_the_demo_model_learns(tmp_path):
    data = make_corpus(tmp_path / "corpus", {"strong": 60, "unlabeled": 20, "synth_val": 20, "test": 40}, seconds=3)
    schedule = [
        "pretrain={iterations: 1, steps_per_epoch: 15}",
        "finetune.full={epochs: 3, steps_per_epoch: 50, ramp_epochs: 3}",
    ]
    results = pipeline.run(quick_config(*schedule, "finetune.batch.strong=8"), data, tmp_path / "run")
    assert results["test"]["sebb"]["segment_f1"] > 0.8


@pytest.mark.parametrize("preset", ["pmam", "pmam_released"])
def test_the_papers_presets_pass_every_stage_at_full_width(preset, passt_file, tmp_path):
    """On two-second clips, which keep the suite short."""
    data = make_corpus(tmp_path / "corpus", {"strong": 6, "unlabeled": 1, "synth_val": 1, "test": 1}, seconds=2)
    overrides = [f"model.backbone.weights={passt_file}", "pretrain.prototypes.count=4"]
    if preset == "pmam_released":
        overrides += ["model.local_windows={length: 1.5}", "pretrain.iterations=1"]
    results = pipeline.run(load_config(preset, overrides, fast_dev_run=True), data, tmp_path / "run")
    assert list(results["timings"])[-6:] == [
        f"pretrain-{len(results['prototypes'])}",
        "finetune-head",
        "finetune-full",
        "detector",
        "test",
        "report",
    ]
    scores = Detector.load(tmp_path / "run").scores(tmp_path / "corpus/test/test_00000.wav")
    assert scores.values.shape == (200, len(results["classes"]))
    shutil.rmtree(tmp_path / "run")


def test_copies_of_held_out_clips_are_not_trained_on(data_file, tmp_path, pmam):
    copy = shutil.copytree(data_file.parent, tmp_path / "data")
    audio, rate = soundfile.read(copy / "test" / "test_00004.wav", dtype="int16")
    soundfile.write(copy / "unlabeled" / "same.flac", audio, rate)
    assert "unlabeled: 1 clips are shared with a held-out split" in pmam("check", "--data", copy / "data.yaml")
    results = pipeline.run(
        quick_config("pretrain.iterations=0"), copy / "data.yaml", tmp_path / "run", pretrain_only=True
    )
    assert (results["coverage"]["unlabeled"]["used"], results["coverage"]["unlabeled"]["listed"]) == (8, 9)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        quick_config("runtime={gpus: 1, precision: auto}", "report=true"),
        quick_crnn("ffd_crnn", "runtime={gpus: 1, precision: auto}"),
    ],
)
def test_a_run_on_a_gpu_gives_a_model_that_scores_alike_on_the_cpu(config, data_file, tmp_path):
    pipeline.run(config, data_file, tmp_path)
    on_gpu, on_cpu = (Detector.load(tmp_path, device, "fp32").scores(noise(3.3), 16_000) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.values, on_cpu.values, atol=0.01)


def test_a_further_test_set_is_scored_on_its_own(finished_run, data_file, tmp_path):
    public = make_corpus(tmp_path / "public", {"test": 14}, seconds=3).parent
    data = edited_data(
        data_file, tmp_path / "data.yaml", test_public_folder=public / "test", test_public_tsv=public / "test.tsv"
    )
    shutil.copytree(finished_run, tmp_path / "run")
    results = pipeline.run(quick_config(), data, tmp_path / "run")
    again = evaluate_scores(tmp_path / "run/scores/test_public/median", public / "test.tsv")
    assert results["test_public"]["median"]["event_map"] == pytest.approx(again["event_map"])
    assert results["test_public"]["median"]["coverage"]["scored"] == 14
    assert results["test"] == results_of(finished_run)["test"]
