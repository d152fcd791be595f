import shutil

import pytest
import torch
from conftest import quick_config, results_of, write_tone
from filelock import FileLock
from safetensors.torch import load_file

from pmam_plugin import Detector, pipeline
from pmam_plugin.errors import InputError
from pmam_plugin.files import content_fingerprint
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster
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
        ("postprocess.median.tune=false", ["detector", "test"]),
        ("finetune.full.rate=1e-4", ["finetune-full", "detector", "test"]),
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
    with (
        FileLock(run_copy / "stages" / ".lock"),
        pytest.raises(InputError, match=r"another process .* delete the lock .*stages.\.lock"),
    ):
        pipeline.run(quick_config(), data_file, run_copy)
    (tmp_path / "mine" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run"):
        pipeline.run(quick_config(), data_file, tmp_path / "mine")


def test_other_settings_in_the_same_folder_set_the_earlier_results_aside(run_copy, finished_run, data_file):
    pipeline.run(quick_config("postprocess.median.tune=false"), data_file, run_copy)
    (earlier,) = (run_copy / "earlier").iterdir()
    assert results_of(earlier) == results_of(finished_run) != results_of(run_copy)
    assert Detector.load(earlier).postprocessing == Detector.load(finished_run).postprocessing


def test_a_stage_under_the_fingerprint_of_an_earlier_release_is_taken_up(tmp_path):
    folder, calls = RunFolder(tmp_path, Cluster(quick_config().runtime), 0), []
    with folder.claimed():
        stored = folder.stage("sum", [1, 2, "needless"], calls.append, 1)
        assert folder.stage("sum", [1, 2], calls.append, 1, earlier=[1, 2, "needless"]) == stored
        assert folder.stage("sum", [1, 2], calls.append, 1, earlier=[1, 2, "other"]) != stored
    assert len(calls) == 2


def test_a_stage_of_another_revision_is_done_again(tmp_path):
    folder, calls = RunFolder(tmp_path, Cluster(quick_config().runtime), 0), []
    with folder.claimed():
        for revision in (0, 0, 1, 1):
            folder.stage("sum", [1, 2], calls.append, revision)
    assert len(calls) == 2


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_running_again_keeps_what_the_user_added_or_changed(run_copy, data_file):
    (run_copy / "scores/mine.txt").write_text("mine")
    detector = run_copy / "model/detector.json"
    original = detector.read_text()
    detector.write_text(original + "\n")
    assert redone(run_copy, data_file) == []
    assert (run_copy / "scores/mine.txt").read_text() == "mine"
    assert detector.read_text() == original
    assert [path.read_text() for path in run_copy.glob("earlier/*/model/detector.json")] == [original + "\n"]


def test_going_back_and_forth_between_settings_loses_nothing(run_copy, data_file):
    for number in range(2):
        (run_copy / "scores/mine.txt").write_text(str(number))
        redone(run_copy, data_file, "postprocess.median.tune=false")
        redone(run_copy, data_file)
    assert sorted(path.read_text() for path in run_copy.glob("earlier/*/scores/mine.txt")) == ["0", "1"]


@pytest.mark.parametrize("file", ["model/model.safetensors", "stage.json"])
def test_a_damaged_stage_is_done_again_and_not_published(run_copy, finished_run, data_file, caplog, file):
    zero_second_half(next(run_copy.glob(f"stages/detector-*/{file}")))
    redone(run_copy, data_file)
    assert f"{file} is damaged" in caplog.text
    assert content_fingerprint(run_copy / "model") == content_fingerprint(finished_run / "model")
    assert not (run_copy / "earlier").exists()


@pytest.mark.parametrize("damage", ["cut off", "one byte"])
def test_a_damaged_checkpoint_starts_its_stage_again(tmp_path, damage):
    def interrupted(work):
        torch.save(torch.ones(10_000), work / "last.ckpt")
        raise KeyboardInterrupt

    folder = RunFolder(tmp_path, Cluster(quick_config().runtime), 0)
    with folder.claimed():
        with pytest.raises(KeyboardInterrupt):
            folder.stage("train", [], interrupted)
        (checkpoint,) = tmp_path.rglob("last.ckpt")
        content = checkpoint.read_bytes()
        checkpoint.write_bytes(content[:20_000] + (b"" if damage == "cut off" else b"x" + content[20_001:]))
        assert folder.stage("train", [], lambda _: {"resumed": checkpoint.exists()}).facts == {"resumed": False}


def test_a_run_is_still_a_run_once_its_stages_are_deleted(run_copy, data_file):
    shutil.rmtree(run_copy / "stages")
    pipeline.run(quick_config("pretrain.iterations=0"), data_file, run_copy, pretrain_only=True)
    assert Detector.load(next((run_copy / "earlier").iterdir())).classes
