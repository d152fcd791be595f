"""Against a real DESED_task checkout at c6bcb45, named by DESED_TASK_DIR. It is copied, never changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml
from conftest import QUICK, quick_config, shared
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pmam_plugin import pipeline
from pmam_plugin.data.corpus import load_corpus
from pmam_plugin.data.embeddings import FILE_NAMES
from pmam_plugin.evaluation.challenge import stock_metrics
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import read_score_folder
from pmam_plugin.host.patching import PATCHES, RECIPE, patch_checkout
from pmam_plugin.inference import Detector

pytestmark = pytest.mark.skipif("DESED_TASK_DIR" not in os.environ, reason="DESED_TASK_DIR names no checkout")


def copy_of_checkout(folder):
    shutil.copytree(
        os.environ["DESED_TASK_DIR"], folder, ignore=shutil.ignore_patterns(".git", "data", "exp", "embeddings")
    )
    patch_checkout(folder, revert=True)
    return folder


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = copy_of_checkout(tmp_path_factory.mktemp("stock") / "DESED_task")
    patch_checkout(folder)
    return folder


@pytest.fixture(scope="module")
def conf(checkout):
    """The stock config, pointed at a small corpus with random embeddings, and with small batches."""
    corpus = checkout.parent / "corpus"
    subprocess.run([sys.executable, shared("esc10/make_corpus.py"), corpus, "--dcase", "--scale", "0.07"], check=True)
    config = yaml.safe_load((checkout / RECIPE / "confs/pretrained.yaml").read_text())
    config["data"] |= yaml.safe_load((corpus / "data.yaml").read_text())["data"]
    config["data"]["eval_folder_44k"] = config["data"]["strong_folder_44k"]
    config["data"]["eval_folder"] = str(corpus / "eval_16k")
    config["training"] |= {
        "batch_size": [2, 2, 2, 2, 2],
        "num_workers": 0,
        "n_epochs": 2,
        "validation_interval": 2,
        "n_epochs_warmup": 1,
    }
    config["pretrained"]["extracted_embeddings_dir"] = str(corpus)
    (corpus / "beats").mkdir()
    for split, name in [*FILE_NAMES.items(), ("weak", "weak_val")]:
        folder = {
            "maestro": "real_maestro_train",
            "maestro_val": "real_maestro_train",
            "maestro_test": "real_maestro_val",
            "eval": "strong",
        }
        clips = [path.stem for path in (corpus / "audio" / folder.get(split, split)).iterdir()]
        with h5py.File(corpus / "beats" / f"{name}.hdf5", "w") as file:
            file["filenames"] = clips
            file["frame_embeddings"] = np.random.default_rng(0).standard_normal((len(clips), 768, 49), np.float32)
    (corpus / "conf.yaml").write_text(yaml.safe_dump(config))
    return corpus / "conf.yaml"


def run_recipe(checkout, conf, log_dir, *arguments):
    command = [
        sys.executable,
        "train_pretrained.py",
        "--conf_file",
        conf,
        "--log_dir",
        log_dir,
        "--gpus",
        "0",
        *arguments,
    ]
    path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, cwd=checkout / RECIPE, env=os.environ | {"PYTHONPATH": path}, check=True)
    return Path(log_dir) / "version_0"


def logged(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}


@pytest.fixture(scope="module")
def stock_run(checkout, conf):
    return run_recipe(checkout, conf, checkout.parent / "crnn")


@pytest.fixture(scope="module")
def pmam_run(checkout, conf):
    """Long enough to detect something, so that equal metrics are not merely zeros."""
    config = yaml.safe_load(conf.read_text())
    config["training"] |= {"n_epochs": 40, "validation_interval": 20, "ema_factor": 0.9}
    conf.with_name("longer.yaml").write_text(yaml.safe_dump(config))
    settings = [*QUICK, "pretrain.iterations=1", "model.frame_length=0.08", "finetune.full.rate=4e-3"]
    return run_recipe(
        checkout, conf.with_name("longer.yaml"), checkout.parent / "pmam", "--pmam", "demo", "--pmam_set", *settings
    )


@pytest.mark.parametrize("order", [1, -1])
def test_git_applies_the_patches_in_either_order(tmp_path, order):
    folder = copy_of_checkout(tmp_path / "DESED_task")
    for patch in sorted(PATCHES.iterdir())[::order]:
        subprocess.run(["git", "apply", "--unidiff-zero", patch], cwd=folder, check=True)
    script = (folder / RECIPE / "train_pretrained.py").read_text()
    compile(script, "train_pretrained.py", "exec")
    assert script.index("adapt_libraries") < script.index("import desed")
    assert script.index("def prepare_run") < script.index("with_pmam_flag") < script.index("__main__")
    assert len(patch_checkout(folder, revert=True)) == 2


def test_without_the_flag_results_are_unchanged(stock_run, conf, tmp_path):
    bare = copy_of_checkout(tmp_path / "DESED_task")
    patch_checkout(bare, ["libraries"])
    runs = [stock_run, run_recipe(bare, conf, tmp_path / "crnn")]
    torch.testing.assert_close(
        *(torch.load(run / "last.ckpt", weights_only=False)["state_dict"] for run in runs), atol=0, rtol=0
    )
    first, second = ({tag: value for tag, value in logged(run).items() if tag.startswith("test/")} for run in runs)
    assert len(first) > 20
    assert first == second


def test_the_export_and_our_metrics_equal_the_stock_test_stages(pmam_run, conf):
    detector, splits = Detector.load(pmam_run / "pmam_model", "cpu", "fp32"), load_corpus(conf).splits
    recordings = [*splits["test"].recordings, *splits["maestro_test"].recordings]
    scores = {r.id: detector.postprocess(detector.scores(r.path)) for r in recordings}
    written = read_score_folder(pmam_run / "metrics_test/teacher/scenario1/scores")
    for clip, theirs in written.items():
        np.testing.assert_allclose(scores[clip].table(theirs.classes), theirs.table(), atol=2e-3)

    # The same frame scores: the recipe's own, of every test clip, as its evaluation mode writes them.
    every_clip = conf.parent / "every_test_clip"
    every_clip.mkdir()
    for recording in recordings:
        shutil.copy(recording.path, every_clip)
    config = yaml.safe_load(conf.read_text())
    config["data"]["eval_folder_44k"] = str(every_clip)
    conf.with_name("eval.yaml").write_text(yaml.safe_dump(config))
    checkout, best = pmam_run.parents[1] / "DESED_task", next(pmam_run.glob("epoch*.ckpt"))
    run_recipe(
        checkout,
        conf.with_name("eval.yaml"),
        pmam_run.parents[1] / "eval",
        "--pmam",
        "--pmam_set",
        "runtime.precision=fp32",
        "--eval_from_checkpoint",
        best,
    )
    folder = next((checkout / RECIPE).glob("lightning_logs/*/metrics_test/teacher_scores/postprocessed"))
    ours = stock_metrics(
        read_score_folder(folder), *(Reference.of_split(splits[name]) for name in ("test", "maestro_test"))
    )
    theirs = {
        tag: value for tag, value in logged(pmam_run).items() if tag.startswith("test/teacher") and "loss" not in tag
    }
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert sum(value > 0 for value in ours.values()) >= 9


def test_it_starts_from_an_existing_pretraining_run_and_takes_stored_embeddings(checkout, conf):
    settings = ["model.backbone.name=stored", "model.frame_length=0.2", "pretrain.iterations=1"]
    pipeline.run(
        quick_config(*settings, f"embeddings={conf.parent / 'beats'}"),
        conf,
        checkout.parent / "mine",
        pretrain_only=True,
    )
    run = run_recipe(checkout, conf, checkout.parent / "from", "--pmam_from", checkout.parent / "mine")
    assert Detector.load(run / "pmam_model").model.trunk.backbone.reads_files
    assert [path.name[:7] for path in (run.parent / "pmam/stages").glob("[a-z]*")] == ["initial"]
