import json
import shutil
import subprocess
import sys

import pytest
from conftest import QUICK, ROOT, edited_data

from pmam_plugin import recipe
from pmam_plugin.version import __version__


def test_help_imports_no_torch():
    program = "import sys, pmam_plugin.cli, pmam_plugin.recipe; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    script = ROOT / "recipes/dcase2024_pmam/train_pretrained.py"
    assert "--pmam [PRESET]" in subprocess.check_output([sys.executable, script, "--help"], text=True)


def test_version_needs_no_command_and_no_arguments_give_the_help(pmam):
    assert pmam("--version") == f"pmam_plugin {__version__}\n"
    assert "Sound event detection" in pmam(status=2)


def test_check_summarises_the_splits(pmam, data_file):
    assert "5 classes: Beep, Chirp, Engine, Hiss, Siren" in pmam("check", "--data", data_file)


def test_run_prints_its_scores_and_a_typo_is_one_line(pmam, data_file, finished_run, tmp_path):
    arguments = [
        "run",
        "--config",
        "demo",
        "--data",
        data_file,
        "--out",
        shutil.copytree(finished_run, tmp_path / "run"),
    ]
    assert "11 of 11" in pmam(*arguments, *QUICK)
    assert pmam(*arguments, "sed=1", status=1) == "Error: demo: there is no setting 'sed'. Did you mean 'seed'?\n"


def test_postprocess_then_evaluate_gives_the_runs_figures(pmam, data_file, finished_run, tmp_path):
    arguments = ["postprocess", finished_run / "scores/raw", "--method", "sebb", "--out", tmp_path / "boxes"]
    pmam(*arguments, "--step-filter-length", 0.48, "--merge-abs", 0.2, "--merge-rel", "inf")
    figures = json.loads(
        pmam("evaluate", "--scores", tmp_path / "boxes", "--reference", data_file.parent / "test.tsv", "--json")
    )
    expected = json.loads((finished_run / "results.json").read_text())["test"]["sebb"]
    assert (figures["psds1"], figures["psds2"]) == pytest.approx((expected["psds1"], expected["psds2"]))
    assert "already holds something" in pmam(*arguments, status=1)


def test_evaluate_takes_event_lists(pmam, data_file):
    labels = data_file.parent / "test.tsv"
    assert json.loads(pmam("evaluate", "--events", labels, "--reference", labels, "--json"))["collar_f1"] == 1
    assert "either --scores or --events" in pmam("evaluate", "--reference", labels, status=1)


def test_the_recipe_trains_resumes_tests_and_writes_evaluation_scores(data_file, tmp_path):
    conf = edited_data(data_file, tmp_path / "conf.yaml", eval_folder=data_file.parent / "unlabeled")
    run, common = tmp_path / "exp", ["--conf_file", str(conf), "--gpus", "0", "--log_dir", str(tmp_path / "exp")]
    recipe.main([*common, "--pmam", "demo", "--fast_dev_run", "pretrain.iterations=1"])
    results = json.loads((run / "results.json").read_text())
    (run / "results.json").unlink()
    conf.unlink()  # from here on, the run knows its own data
    common = common[2:]
    recipe.main([*common, "--resume_from_checkpoint", str(run / "stages/any.partial/last.ckpt")])
    assert json.loads((run / "results.json").read_text()) == results
    recipe.main([*common, "--test_from_checkpoint", str(run / "model")])
    assert json.loads((run / "test/results.json").read_text())["test"]["sebb"]["coverage"]["scored"] == 11
    recipe.main([*common, "--eval_from_checkpoint", str(run)])
    assert [len(list((run / "eval/scores" / kind).iterdir())) for kind in ("raw", "sebb")] == [8, 8]
