"""Against a real DESED_task checkout at c6bcb45, named by DESED_TASK_DIR. It is copied, never changed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from conftest import QUICK, quick_config, random_batch, results_of, shared
from gpu import simulated_gpu
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pmam_plugin import pipeline, recipe
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import SPLIT_KINDS
from pmam_plugin.evaluation.metrics.challenge import stock_metrics
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.score_files import read_score_folder
from pmam_plugin.host.checkpoint import load_stock_checkpoint
from pmam_plugin.host.patching import PATCHES, RECIPE, patch_checkout
from pmam_plugin.models.backbones.beats import Beats
from pmam_plugin.pipeline.store.leakage import read_data_use
from pmam_plugin.prediction import Detector
from pmam_plugin.report.scored_folders import StockRun
from pmam_plugin.report.systems import load_systems

pytestmark = pytest.mark.skipif("DESED_TASK_DIR" not in os.environ, reason="DESED_TASK_DIR names no checkout")
SMALL_PMAM = [*QUICK, "pretrain.iterations=1", "model.frame_length=0.08", "finetune.batch.synth=2"]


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
        "batch_size": [1, 2, 2, 2, 2],
        "num_workers": 0,
        "n_epochs": 2,
        "validation_interval": 2,
        "n_epochs_warmup": 1,
        "n_test_thresholds": 2,
    }
    config["pretrained"]["extracted_embeddings_dir"] = str(corpus)
    (corpus / "beats").mkdir()
    for split, name in [*((split, kind.embeddings_name) for split, kind in SPLIT_KINDS.items()), ("weak", "weak_val")]:
        folder = {
            "maestro": "real_maestro_train",
            "maestro_val": "real_maestro_train",
            "maestro_test": "real_maestro_val",
            "eval": "strong",
        }
        clips = [path.stem for path in (corpus / "audio" / folder.get(split, split)).iterdir()]
        with h5py.File(corpus / "beats" / f"{name}.hdf5", "w") as file:
            file["filenames"] = clips
            rng = np.random.default_rng(0)
            kinds = rng.standard_normal((8, 768), np.float32)[rng.integers(8, size=(len(clips), 7)).repeat(7, 1)]
            file["frame_embeddings"] = (kinds + rng.standard_normal(kinds.shape, np.float32)).swapaxes(1, 2)
    (corpus / "conf.yaml").write_text(yaml.safe_dump(config))
    return corpus / "conf.yaml"


def run_python(checkout, *arguments, **variables):
    path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": path} | variables
    subprocess.run([sys.executable, *arguments], cwd=checkout / RECIPE, env=variables, check=True)


def edited_conf(conf, path, data=None, **training):
    config = yaml.safe_load(conf.read_text())
    config["data"] |= data or {}
    config["training"] |= training
    path.write_text(yaml.safe_dump(config))
    return path


def run_recipe(checkout, conf, log_dir, *arguments):
    run_python(checkout, "train_pretrained.py", "--conf_file", conf, "--log_dir", log_dir, "--gpus", "0", *arguments)
    return Path(log_dir) / "version_0"


def logged(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}


@pytest.fixture(scope="module")
def stock_run(checkout, conf):
    return run_recipe(checkout, conf, checkout.parent / "crnn")


@pytest.fixture(scope="module")
def pmam_run(checkout, conf):
    settings = [*SMALL_PMAM, "finetune={full: {rate: 4e-3, epochs: 1}, validate_every: 2}", "runtime.accumulate=2"]
    return run_recipe(checkout, conf, checkout.parent / "pmam", "--pmam", "demo", "--pmam_set", *settings)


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


def test_the_export_gives_the_scores_that_the_recipe_tested(pmam_run, conf):
    detector, splits = Detector.load(pmam_run / "pmam_model", "cpu", "fp32"), load_corpus(conf).splits
    scores = {r.id: detector.postprocess(detector.scores(r.path)) for r in splits["test"].recordings}
    written = read_score_folder(pmam_run / "metrics_test/teacher/scenario1/scores")
    assert len(written) > 20
    for clip, theirs in written.items():
        np.testing.assert_allclose(scores[clip].table(theirs.classes), theirs.table(), atol=2e-3)


def test_our_settings_reach_the_stock_trainer_and_its_model_knows_its_training_audio(pmam_run):
    assert torch.load(pmam_run / "last.ckpt", weights_only=False)["global_step"] == 4
    assert np.isfinite(logged(pmam_run)["val/obj_metric"])
    assert {use.purpose for use in read_data_use(pmam_run / "pmam_model")} == {"trained", "validated", "unlabelled"}
    assert len(read_score_folder(pmam_run / "metrics_test/teacher/raw")) > 20


def test_compare_gives_the_stock_trainers_own_ranking_score(pmam_run):
    figures, (system,) = logged(pmam_run), load_systems([pmam_run]).systems
    theirs = figures["test/teacher/psds1/sed_scores_eval"] + figures["test/teacher/segment_mpauc/sed_scores_eval"]
    ranking = system.mean("median", "ranking")
    assert ranking.resampled.min() < ranking.value == pytest.approx(theirs, abs=1e-4)


# The recipe with a first epoch that validates best, and a test that notes its weights in place of scoring them. In the
# epoch STOP_IN it gets SLURM's signal, and is then killed.
SCRIPTED_RECIPE = """
import os, signal, torch
import train_pretrained as recipe
config, arguments, state, evaluation = recipe.prepare_run()
class Task(recipe.SEDTask4):
    def validation_step(self, *_):
        pass
    def on_validation_epoch_end(self):
        self.log("val/obj_metric", 1 / (1 + self.current_epoch))
    def on_train_batch_end(self, *_):
        if str(self.current_epoch) == os.environ.get("STOP_IN"):
            signal.raise_signal(signal.SIGUSR1)
            os._exit(0)
    def test_dataloader(self):
        return torch.utils.data.DataLoader(torch.utils.data.Subset(self.test_data, [0]))
    def on_test_epoch_end(self):
        torch.save(self.state_dict(), os.path.join(self.exp_dir, "tested.pt"))
recipe.SEDTask4 = Task
recipe.single_run(config, arguments.log_dir, "0", arguments.resume_from_checkpoint, state, arguments.fast_dev_run)
"""


@pytest.fixture
def slurm_job(checkout, tmp_path):
    """Runs that recipe with a job's variables, and with an `scontrol` that only notes its arguments."""
    scontrol = tmp_path / "bin/scontrol"
    scontrol.parent.mkdir()
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path / "scontrol.txt"}\n')
    scontrol.chmod(0o755)
    job = {"SLURM_JOB_ID": "17", "SLURM_JOB_NAME": "sed", "SLURM_NTASKS": "1", "SLURM_NNODES": "1"}
    job |= dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")
    job["PATH"] = os.pathsep.join([str(scontrol.parent), os.environ["PATH"]])
    return lambda *arguments, **variables: run_python(
        checkout, "-c", SCRIPTED_RECIPE, "--gpus", "0", *arguments, **job | variables
    )


def checkpoint_of(folder, pattern):
    (path,) = folder.glob(pattern)
    return torch.load(path, weights_only=False)


def assert_first_epoch_was_tested(folder):
    best = checkpoint_of(folder, "epoch=0-*.ckpt")["state_dict"]
    torch.testing.assert_close(torch.load(folder / "tested.pt"), best, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="SLURM's signal")
def test_a_requeued_job_continues_each_seed_in_its_own_folder(slurm_job, conf, tmp_path):
    first, second = (tmp_path / f"exp/version_{number}" for number in (0, 1))
    common = ["--conf_file", conf, "--log_dir", tmp_path / "exp", "--pmam", "demo", "--pmam_set", *SMALL_PMAM]
    common.append("finetune.full.epochs=2")
    slurm_job(*common, "seed=1", STOP_IN="1")
    assert "requeue 17" in (tmp_path / "scontrol.txt").read_text()
    slurm_job(*common, "seed=2")
    slurm_job(*common, "seed=1", SLURM_RESTART_COUNT="1")
    slurm_job(*common, "seed=2", SLURM_RESTART_COUNT="1")  # which has nothing left to do

    assert sorted((tmp_path / "exp").glob("version_*")) == [first, second]
    assert not list(tmp_path.rglob("hpc_ckpt*"))
    for seed, (folder, attempts) in enumerate([(first, 2), (second, 1)], 1):
        assert_first_epoch_was_tested(folder)
        last = checkpoint_of(folder, "last*.ckpt")
        assert (last["hyper_parameters"]["training"]["seed"], last["epoch"]) == (seed, 3)
        energy = pd.read_csv(folder / "codecarbon/emissions_baseline_training.csv")
        assert list(energy["project_name"])[-1 - attempts :] == [
            "pretrain-1",
            *["DCASE Task 4 SED TRAINING"] * attempts,
        ]
        assert logged(folder)["/train/tot_energy_kWh"] == pytest.approx(energy["energy_consumed"].sum())
    assert (first / "tested.pt").read_bytes() != (second / "tested.pt").read_bytes()
    assert StockRun(first, "test").settings() == StockRun(second, "test").settings() != {}


@pytest.mark.skipif(sys.platform == "win32", reason="SLURM's signal")
def test_a_checkpoint_alone_resumes_the_crnn_on_its_cleaned_lists(slurm_job, conf, tmp_path, capfd):
    weak = Path(yaml.safe_load(conf.read_text())["data"]["weak_tsv"]).read_text()
    (tmp_path / "weak.tsv").write_text(weak + "never_downloaded.wav\tDog\n")
    data = {"weak_tsv": str(tmp_path / "weak.tsv")}
    own = edited_conf(conf, tmp_path / "conf.yaml", data, seed=5, validation_interval=1, batch_size=[1, 1, 1, 4, 1])
    slurm_job("--conf_file", own, "--log_dir", tmp_path / "exp", "--clean_lists", STOP_IN="1")
    own.unlink()
    folder = (tmp_path / "exp").rename(tmp_path / "moved") / "version_0"
    resume = ["--resume_from_checkpoint", folder / "hpc_ckpt_1.ckpt"]
    with pytest.raises(subprocess.CalledProcessError):
        slurm_job(*resume, "--conf_file", conf)
    assert "Leave --conf_file out" in capfd.readouterr().err
    slurm_job(*resume)

    assert_first_epoch_was_tested(folder)
    trained = checkpoint_of(folder, "last*.ckpt")["hyper_parameters"]
    assert (trained["training"]["seed"], Path(trained["data"]["weak_tsv"]).read_text()) == (5, weak)
    assert len(pd.read_csv(folder / "codecarbon/emissions_baseline_training.csv")) == 2


def test_the_recipe_writes_evaluation_scores_from_a_pmam_checkpoint(checkout, pmam_run, conf):
    """Into --log_dir, and with --pmam left out."""
    run = run_recipe(checkout, conf, checkout.parent / "eval", "--eval_from_checkpoint", pmam_run / "last.ckpt")
    assert read_data_use(run / "pmam_model") == read_data_use(pmam_run / "pmam_model")
    folder = run / "metrics_test/teacher_scores/postprocessed"
    assert list(read_score_folder(folder)) == [r.id for r in load_corpus(conf).splits["strong"].recordings]


# The stock test stage on a fair detector's scores: the labels, blurred by noise. A briefly trained model scores zeros.
STOCK_TEST_STAGE = """
import json, sys, torch, sed_scores_eval
import train_pretrained as recipe
class Task(recipe.SEDTask4):
    def test_step(self, batch, number):
        noise = torch.nn.functional.avg_pool1d(torch.randn_like(batch[1]), 9, 1, 4)
        self.detect = lambda *_: ((5 * batch[1] - 3 + 4 * noise).sigmoid(), None)
        super().test_step(batch, number)
    def on_test_end(self):
        sed_scores_eval.io.write_sed_scores(self.test_buffer_sed_scores_eval_teacher, "scores")
        json.dump({key: float(value) for key, value in self.trainer.logged_metrics.items()}, open("figures.json", "w"))
recipe.SEDTask4 = Task
torch.manual_seed(0)
config, arguments, state, _ = recipe.prepare_run()
recipe.single_run(config, arguments.log_dir, "0", None, state)
"""


def test_on_the_same_frame_scores_our_metrics_equal_the_stock_test_stages(checkout, stock_run, conf, tmp_path):
    conf = edited_conf(conf, tmp_path / "conf.yaml", n_test_thresholds=50)
    arguments = ["--conf_file", conf, "--gpus", "0", "--test_from_checkpoint", stock_run / "last.ckpt"]
    run_python(checkout, "-c", STOCK_TEST_STAGE, *arguments)
    figures, splits = json.loads((checkout / RECIPE / "figures.json").read_text()), load_corpus(conf).splits
    references = (Reference.of_split(splits[name]) for name in ("test", "maestro_test"))
    ours = stock_metrics(read_score_folder(checkout / RECIPE / "scores"), *references)
    theirs = {name: value for name, value in figures.items() if name.startswith("test/teacher") and "loss" not in name}
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert all(0.05 < value < 1 for value in ours.values())


def test_it_starts_from_an_existing_pretraining_run_and_takes_stored_embeddings(checkout, conf):
    settings = ["model.backbone.name=stored", "model.frame_length=0.2", "pretrain.iterations=1"]
    pipeline.run(
        quick_config(*settings, f"embeddings={conf.parent / 'beats'}"),
        conf,
        checkout.parent / "mine",
        pretrain_only=True,
    )
    run = run_recipe(checkout, conf, checkout.parent / "from", "--pmam_from", checkout.parent / "mine")
    assert Detector.load(run / "pmam_model").members[0].model.trunk.embedding_source == "files"
    assert list(results_of(run.parent / "pmam")["timings"]) == ["initial", "report"]


STOCK_OUTPUTS = """
import sys, torch
import train_pretrained as recipe
checkpoint = torch.load(sys.argv[1], weights_only=False)
config = checkpoint["hyper_parameters"]
task = recipe.SEDTask4(config, recipe.get_encoder(config), recipe.CRNN(**config["net"]), None).eval()
task.load_state_dict({name: value for name, value in checkpoint["state_dict"].items() if "total_" not in name})
audio = torch.randn(2, 160_000) * torch.linspace(0, 0.2, 160_000)
embeddings, mask = torch.randn(2, 768, 496), torch.rand(2, 27) > 0.3
with torch.no_grad():
    mel = task.mel_spec(audio)
    teacher = task.detect(mel, task.sed_teacher, embeddings)
    student = task.detect(mel, task.sed_student, embeddings, classes_mask=mask)
torch.save((audio, embeddings, mask, teacher, student), sys.argv[2])
"""

STOCK_BEATS = """
import sys, torch
from local.beats.BEATs import BEATs, BEATsConfig, BEATsModel
cfg = {"input_patch_size": 16, "deep_norm": True, "relative_position_embedding": True}
cfg |= {"gru_rel_pos": True, "max_distance": 800}
torch.save({"cfg": cfg, "model": BEATs(BEATsConfig(cfg)).state_dict()}, sys.argv[1])
audio = torch.randn(1, 160_000) * torch.linspace(0, 0.2, 160_000)
with torch.no_grad():
    torch.save((audio, BEATsModel(sys.argv[1]).eval()(audio)["frame"]), sys.argv[2])
"""


def test_a_stock_checkpoint_gives_the_stock_outputs(checkout, stock_run, conf, tmp_path):
    run_python(checkout, "-c", STOCK_OUTPUTS, stock_run / "last.ckpt", tmp_path / "outputs.pt")
    audio, embeddings, mask, (frames, _), (masked_frames, masked_clip) = torch.load(tmp_path / "outputs.pt")
    teacher = replace(load_stock_checkpoint(stock_run / "last.ckpt").members[0], precision="fp32")
    ours = [s.values for s in teacher.score_streams(([clip.numpy()] for clip in audio), iter(embeddings.mT.numpy()))]
    np.testing.assert_allclose(np.stack(ours)[:, :156], frames.mT, atol=1e-5, rtol=0)

    student = load_stock_checkpoint(stock_run / "last.ckpt", "student").members[0].model
    batch = random_batch(student.trunk.grid, 2, 27)._replace(audio=audio, embeddings=embeddings.mT, class_mask=mask)
    output = student(student.trunk.prepare(batch))
    torch.testing.assert_close(output.frames[:, :156] * mask[:, None], masked_frames.mT, atol=1e-5, rtol=0)
    torch.testing.assert_close(output.clip * mask, masked_clip, atol=1e-5, rtol=0)

    recipe.main(
        ["--conf_file", str(conf), "--log_dir", str(tmp_path), "--test_from_checkpoint", str(stock_run / "last.ckpt")]
    )
    run, stock = load_systems([tmp_path / "test", stock_run], dcase=True).systems
    assert run.mean("median", "psds2").value == pytest.approx(stock.mean("median", "psds2").value, abs=0.02)


def test_beats_equals_the_baselines(checkout, tmp_path):
    run_python(checkout, "-c", STOCK_BEATS, tmp_path / "beats.pt", tmp_path / "outputs.pt")
    audio, theirs = torch.load(tmp_path / "outputs.pt")
    with torch.no_grad():
        torch.testing.assert_close(
            Beats.pretrained(str(tmp_path / "beats.pt")).eval().embed(audio), theirs.mT, atol=1e-3, rtol=0
        )


@simulated_gpu.needs_simulator
def test_the_pmam_flag_runs_to_its_end_on_a_simulated_gpu(checkout, conf, tmp_path):
    arguments = ["--conf_file", conf, "--log_dir", tmp_path / "pmam", "--gpus", "1", "--pmam", "demo", "--pmam_set"]
    arguments += [setting for setting in QUICK if not setting.startswith(("runtime", "postprocess"))]
    arguments += ["pretrain.iterations=1", "model.frame_length=0.16", "runtime.workers=0"]
    arguments += ["finetune={batch: {synth: 2}, full: {epochs: 1}, validate_every: 2}"]
    run_python(checkout, simulated_gpu.__file__, "train_pretrained.py", *arguments)
    assert results_of(tmp_path / "pmam/pmam")["hardware"]["accelerator"] == "cuda"
    tested = [value for tag, value in logged(tmp_path / "pmam/version_0").items() if tag.startswith("test/")]
    assert len(tested) > 20 and np.isfinite(tested).all()
    assert Detector.load(tmp_path / "pmam/version_0/pmam_model").classes
