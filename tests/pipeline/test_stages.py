import shutil

import pytest
import torch
from conftest import quick_config, results_of, write_tone
from filelock import FileLock
from safetensors.torch import load_file

from pmam_plugin import Detector, pipeline
from pmam_plugin.errors import InputError
from pmam_plugin.training.phase import Phase


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def redone(run, data_file, *overrides):
    before = {path.name for path in (run / "stages").iterdir()}
    stages = pipeline.run(quick_config(*overrides), data_file, run)["stages"]
    return [stage.rpartition("-")[0] for stage in stages if stage not in before]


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


def test_a_run_in_use_and_a_folder_of_other_files_are_left_alone(run_copy, data_file, tmp_path):
    with FileLock(run_copy / "stages" / ".lock"), pytest.raises(InputError, match="another process"):
        pipeline.run(quick_config(), data_file, run_copy)
    (tmp_path / "mine" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run"):
        pipeline.run(quick_config(), data_file, tmp_path / "mine")


def test_other_settings_in_the_same_folder_set_the_earlier_results_aside(run_copy, finished_run, data_file):
    pipeline.run(quick_config("postprocess.median.tune=false"), data_file, run_copy)
    (earlier,) = (run_copy / "earlier").iterdir()
    assert results_of(earlier) == results_of(finished_run) != results_of(run_copy)
    assert Detector.load(earlier).postprocessing == Detector.load(finished_run).postprocessing
