"""The adapter's contract. These tests need no DESED_task checkout; test_stock_recipe.py has those that do."""

import copy
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import quick_config, tiny_model

from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.host import compat, patching
from pmam_plugin.host.datasets import use_cleaned_lists, without_copies
from pmam_plugin.host.flag import with_pmam_flag
from pmam_plugin.host.stock_model import StockMel, StockModel, stock_detector
from pmam_plugin.host.trainer import adopt_frame_rate, pmam_trainer
from pmam_plugin.prediction import Scorer

SCRIPT, TRAINER = patching.STOCK_DIGESTS


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Files of the stock ones' lengths, which pass for them."""
    for file, lines in ((SCRIPT, 674), (TRAINER, 1491)):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("".join(f"line {number}\n" for number in range(lines)))
        monkeypatch.setitem(patching.STOCK_DIGESTS, file, hashlib.sha256((tmp_path / file).read_bytes()).hexdigest())
    return tmp_path


def contents(checkout):
    return [(checkout / file).read_bytes() for file in (SCRIPT, TRAINER)]


def test_patches_only_add_lines():
    for path in patching.PATCHES.iterdir():
        hunks = path.read_text().split("@@\n")[1:]
        assert hunks
        assert all(line.startswith("+") for hunk in hunks for line in hunk.split("diff --git")[0].splitlines())


@pytest.mark.parametrize("patch", patching.PATCH_FILES)
def test_pmam_patch_does_what_git_apply_does(checkout, patch):
    stock = contents(checkout)
    subprocess.run(
        ["git", "apply", "--unidiff-zero", patching.PATCHES / patching.PATCH_FILES[patch]], cwd=checkout, check=True
    )
    assert contents(checkout) != stock
    assert patching.patch_checkout(checkout, [patch]) == []


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_patching_repeats_and_reverts(checkout, newline):
    (checkout / SCRIPT).write_bytes((checkout / SCRIPT).read_bytes().replace(b"\n", newline))
    stock = contents(checkout)
    assert patching.patch_checkout(checkout) == [SCRIPT, TRAINER]
    assert patching.patch_checkout(checkout) == []
    assert patching.patch_checkout(checkout, ["flag"], revert=True) == [SCRIPT]
    assert b"compat" in contents(checkout)[0]
    patching.patch_checkout(checkout, revert=True)
    assert contents(checkout) == stock


def test_an_unknown_version_is_refused_before_anything_is_written(checkout):
    (checkout / TRAINER).write_text("edited\n")
    before = contents(checkout)
    with pytest.raises(InputError, match=r"sed_trainer_pretrained\.py: edited, or not from DESED_task at c6bcb45"):
        patching.patch_checkout(checkout)
    assert contents(checkout) == before


def test_without_the_flag_the_recipe_gets_its_own_arguments():
    assert with_pmam_flag(lambda argv: argv)(["--gpus", "0", "--fast_dev_run"]) == ["--gpus", "0", "--fast_dev_run"]


def test_without_the_baseline_extra_there_is_one_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "sed_scores_eval", None)
    with pytest.raises(SystemExit, match=r"needs sed_scores_eval\. Install pmam_plugin with its \[baseline\] extra"):
        compat.adapt_libraries()


def test_the_model_is_copyable_and_gives_masked_probabilities_with_time_last():
    network = StockModel(tiny_model(), quick_config().decode)
    mel, mask = (
        StockMel(network.model)(torch.randn(2, 32_000)),
        torch.tensor([[True, False, True], [False, True, True]]),
    )
    frames, clip = copy.deepcopy(network)(mel, classes_mask=mask)
    assert (frames.shape, clip.shape, frames.dtype) == ((2, 3, 50), (2, 3), torch.float32)
    assert torch.equal(frames.amin(2) > 0, mask)
    assert torch.equal(clip > 0, mask)
    assert 0 < network.eval()(mel)[0].min() < network(mel)[0].max() < 1


def test_the_export_gives_the_scores_that_the_recipe_tests():
    network, audio = StockModel(tiny_model(), quick_config().decode, "fp32").eval(), torch.randn(1, 32_000)
    detector = stock_detector(Scorer(network.model, network.decoding, "fp32"), [1, 3, 7])
    expected = network(StockMel(network.model)(audio))[0][0].T.detach()
    np.testing.assert_allclose(detector.scores(audio[0].numpy(), 16_000).values, expected, atol=1e-6)
    assert detector.chosen().filters["c"].parameters == {"length": 0.28}


def test_median_lengths_keep_their_seconds_at_the_new_frame_rate():
    stock = {
        "data": {"fs": 16_000, "net_subsample": 4},
        "feats": {"hop_length": 256},
        "net": {"median_filter": [1, 5, 13]},
        "scaler": {},
    }
    adopt_frame_rate(stock, tiny_model("model.frame_length=0.01").trunk)
    assert stock["net"]["median_filter"] == [7, 33, 83]
    assert stock["feats"]["hop_length"] * stock["data"]["net_subsample"] / stock["data"]["fs"] == 0.01


def test_the_classifier_trains_alone_first_and_then_each_part_at_its_own_rate():
    class Stock:
        def __init__(self, student):
            self.sed_student, self.sed_teacher = student, copy.deepcopy(student)
            self.scheduler = {"scheduler": SimpleNamespace(_get_scaling_factor=lambda: 0.5)}
            self.trainer, self.current_epoch = SimpleNamespace(max_epochs=10), 0

    config = quick_config("finetune.full={rate: 2, classifier_rate: 4, backbone_rate: 1}")
    task = pmam_trainer(Stock, config, False)(StockModel(tiny_model(), config.decode))
    model = task.sed_student.model
    task.on_train_batch_start(None, 0)
    assert {parameter for parameter in model.parameters() if parameter.requires_grad} == set(model.heads.parameters())
    task.current_epoch = 1
    task.on_train_batch_start(None, 0)
    assert [group["lr"] for group in task.opt.param_groups] == [0.5, 0.5, 1, 2]
    assert all(parameter.requires_grad for group in task.opt.param_groups for parameter in group["params"])
    assert task.sed_teacher.model.trunk.encoder.cnn.training
    assert not any(parameter.requires_grad for parameter in task.sed_teacher.parameters())


def test_with_our_schedule_the_learning_rates_and_consistency_weight_follow_the_phases():
    class Stock:
        def __init__(self, student):
            self.sed_student, self.sed_teacher = student, copy.deepcopy(student)
            self.scheduler, self.hparams = {"scheduler": SimpleNamespace()}, {"training": {}}
            self.trainer, self.current_epoch = SimpleNamespace(num_training_batches=4), 1

    full = "{classifier_rate: 4, warmup_epochs: 1, decay_epochs: 0, consistency: 8, ramp: linear, ramp_epochs: 2}"
    config = quick_config(f"finetune.full={full}")
    task = pmam_trainer(Stock, config, True)(StockModel(tiny_model(), config.decode))
    task.on_train_batch_start(None, 1)  # half an epoch into the second phase
    assert (task.opt.param_groups[-1]["lr"], task.hparams["training"]["const_max"]) == (2, 2)


def test_the_stock_trainers_lists_lose_copies_of_test_clips_and_rows_with_no_audio(data_file, tmp_path):
    corpus = shutil.copytree(data_file.parent, tmp_path / "corpus")
    shutil.copy(corpus / "test/test_00001.wav", corpus / "strong/strong_00002.wav")
    shutil.copy(corpus / "test/test_00002.wav", corpus / "unlabeled/unlabeled_00003.wav")
    (corpus / "weak/weak_00004.wav").unlink()
    (corpus / "durations.tsv").write_text("filename\tduration\n")

    class UnlabeledSet(list):
        def __init__(self, folder):
            self.examples = sorted(Path(folder).iterdir())
            super().__init__(self.examples)

    recipe = {"UnlabeledSet": UnlabeledSet}
    paths = dict.fromkeys(["synth_val_dur", "test_dur"], corpus / "durations.tsv")
    paths["unlabeled_folder"] = str(corpus / "unlabeled")
    use_cleaned_lists(recipe, {"data": paths}, without_copies(load_corpus(corpus / "data.yaml")), tmp_path)
    for split, gone in (("strong", "strong_00002"), ("weak", "weak_00004"), ("test", "nothing")):
        expected = [line for line in (corpus / f"{split}.tsv").read_text().splitlines() if gone not in line]
        assert Path(paths[f"{split}_tsv"]).read_text().splitlines() == expected
    assert [path.stem[-1] for path in recipe["UnlabeledSet"](paths["unlabeled_folder"])] == list("0124567")
