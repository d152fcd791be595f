import shutil

import numpy as np
import pytest
import soundfile
import torch
from conftest import edited_data, quick_config, results_of, write_tone
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.demo import make_corpus
from pmam_plugin.errors import InputError, TrainingError
from pmam_plugin.evaluation.folders import evaluate_scores
from pmam_plugin.prediction import Detector
from pmam_plugin.training.phase import Phase


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def redone(run, data_file, *overrides):
    before = {path.name for path in (run / "stages").iterdir()}
    stages = pipeline.run(quick_config(*overrides), data_file, run)["stages"]
    return [stage.rpartition("-")[0] for stage in stages if stage not in before]


def test_a_run_writes_its_model_scores_results_and_logs(finished_run, data_file):
    results = results_of(finished_run)
    assert {path.name for path in (finished_run / "model").iterdir()} == {
        "model.json",
        "model.safetensors",
        "detector.json",
    }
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
    assert {"prototypes/alive", "train/prototypes", "train/consistency", "validation/teacher"} <= logged


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("runtime.inference_batch=3", []),
        ("postprocess.median.tune=false", ["detector", "test"]),
        ("finetune.full.rate=1e-4", ["finetune-full", "detector", "test"]),
        ("pretrain.iterations=1", ["finetune-head", "finetune-full", "detector", "test"]),
    ],
)
def test_only_stages_whose_settings_changed_are_redone(run_copy, finished_run, data_file, override, expected):
    assert redone(run_copy, data_file, override) == expected
    assert redone(run_copy, data_file) == []
    assert results_of(run_copy) == results_of(finished_run)


def test_only_stages_whose_data_changed_are_redone(run_copy, data_file, tmp_path):
    moved = shutil.copytree(data_file.parent, tmp_path / "moved")
    assert redone(run_copy, moved / "data.yaml") == []
    write_tone(moved / "test" / "test_00000.wav")
    assert redone(run_copy, moved / "data.yaml") == ["test"]
    with (moved / "strong.tsv").open("a") as file:
        file.write("strong_00000.wav\t0\t2\tBeep\n")
    assert redone(run_copy, moved / "data.yaml") == ["finetune-head", "finetune-full", "detector", "test"]


def test_an_interrupted_run_continues_to_the_same_weights(finished_run, data_file, tmp_path, monkeypatch):
    step, steps = Phase.training_step, []

    def failing_step(phase, batch):
        steps.append(phase.global_step)
        if len(steps) in (4, 17):  # the second epoch of pretrain-1, then the third of finetune-full
            raise OSError("No space left on device")
        return step(phase, batch)

    monkeypatch.setattr(Phase, "training_step", failing_step)
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            pipeline.run(quick_config(), data_file, tmp_path)
    pipeline.run(quick_config(), data_file, tmp_path)
    assert steps == [0, 1, 2, 3, 2, 3, 0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4, 4, 5]
    torch.testing.assert_close(
        *(load_file(run / "model/model.safetensors") for run in (tmp_path, finished_run)), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    "override",
    [
        "pretrain.iterations=0",
        "pretrain.mask.ratio=0",
        "pretrain.prototypes.name=kmeans",
        "pretrain.objective=info_nce",
        "model.feature_norm=position",
        "seed=1",
    ],
)
def test_each_ablation_runs_and_gives_another_trunk(finished_run, data_file, tmp_path, override):
    data = edited_data(data_file, tmp_path / "data.yaml", without=["synth_val", "test"])
    pipeline.run(quick_config(override, "finetune.full.epochs=0"), data, tmp_path / "run")
    ours, usual = (load_file(run / "trunk/model.safetensors") for run in (tmp_path / "run", finished_run))
    assert not torch.equal(ours["context.norm.weight"], usual["context.norm.weight"])
    assert Detector.load(tmp_path / "run").classes == tuple(results_of(finished_run)["classes"])


@pytest.mark.parametrize("labelled", ["strong", "weak"])
def test_pretraining_needs_no_labels_and_a_later_run_starts_from_it(data_file, tmp_path, labelled):
    others = {"strong", "synth", "weak", "synth_val", "test"}
    pipeline.run(
        quick_config("pretrain.iterations=1"),
        edited_data(data_file, tmp_path / "u.yaml", without=others),
        tmp_path / "u",
    )
    assert not (tmp_path / "u" / "model").exists()
    data = edited_data(data_file, tmp_path / "l.yaml", without=others - {labelled} | {"unlabeled"})
    results = pipeline.run(quick_config(f"start_from={tmp_path / 'u'}", "finetune.full.epochs=0"), data, tmp_path / "l")
    assert list(results["timings"]) == ["initial", "finetune-head", "detector"]
    pretrained, tuned = (
        load_file(tmp_path / "u/trunk/model.safetensors"),
        load_file(tmp_path / "l/model/model.safetensors"),
    )
    assert all(torch.equal(value, tuned[f"trunk.{name}"]) for name, value in pretrained.items())


def test_bad_test_audio_is_found_before_any_training(data_file, tmp_path):
    copy = shutil.copytree(data_file.parent, tmp_path / "data")
    soundfile.write(copy / "test" / "test_00002.wav", np.full(32_000, np.inf), 16_000, "FLOAT")
    with pytest.raises(InputError, match=r"test_00002\.wav"):
        pipeline.run(quick_config(), copy / "data.yaml", tmp_path / "run")
    assert not list((tmp_path / "run" / "stages").glob("pr*"))


def test_silence_collapses_the_prototypes(tmp_path):
    for number in range(3):
        write_tone(tmp_path / "audio" / f"{number}.wav", pitch=0)
    (tmp_path / "data.yaml").write_text("data: {unlabeled_folder: audio, audio_max_len: 2}")
    with pytest.raises(TrainingError, match="collapsed"):
        pipeline.run(quick_config("model.feature_norm=position"), tmp_path / "data.yaml", tmp_path / "run")


def test_a_run_in_use_and_a_folder_of_other_files_are_left_alone(run_copy, data_file, tmp_path):
    with FileLock(run_copy / "stages" / ".lock"), pytest.raises(InputError, match="another process"):
        pipeline.run(quick_config(), data_file, run_copy)
    (tmp_path / "mine" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run"):
        pipeline.run(quick_config(), data_file, tmp_path / "mine")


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


def test_other_settings_in_the_same_folder_set_the_earlier_results_aside(run_copy, finished_run, data_file):
    pipeline.run(quick_config("postprocess.median.tune=false"), data_file, run_copy)
    (earlier,) = (run_copy / "earlier").iterdir()
    assert results_of(earlier) == results_of(finished_run) != results_of(run_copy)
    assert Detector.load(earlier).postprocessing == Detector.load(finished_run).postprocessing


def test_copies_of_held_out_clips_are_not_trained_on(data_file, tmp_path, pmam):
    copy = shutil.copytree(data_file.parent, tmp_path / "data")
    audio, rate = soundfile.read(copy / "test" / "test_00004.wav", dtype="int16")
    soundfile.write(copy / "unlabeled" / "same.flac", audio, rate)
    assert "unlabeled: 1 clips are shared with a held-out split" in pmam("check", "--data", copy / "data.yaml")
    results = pipeline.run(
        quick_config("pretrain.iterations=0"), copy / "data.yaml", tmp_path / "run", pretrain_only=True
    )
    assert (results["coverage"]["unlabeled"]["used"], results["coverage"]["unlabeled"]["listed"]) == (8, 9)
