import pytest
from conftest import QUICK, results_of

from pmam_plugin import InputError, pipeline


def test_presets_are_trained_over_seeds_and_compared_and_the_same_command_continues(pmam, data_file, tmp_path):
    (tmp_path / "wide.yaml").write_text("extends: demo\nmodel: {width: 32}")
    quick = [*QUICK, "pretrain.iterations=0", "finetune.full.epochs=0", "postprocess.median.tune=false"]
    command = ["sweep", "demo", tmp_path / "wide.yaml", "--data", data_file, "--out", tmp_path / "all", "--seeds", 2]
    command += [word for setting in quick for word in ("--set", setting)]
    assert "comparison.html" in pmam(*command)
    runs = sorted(tmp_path.glob("all/*/seed-*"))
    settings = [(results_of(run)["config"]["model"]["width"], results_of(run)["config"]["seed"]) for run in runs]
    assert settings == [(64, 1), (64, 2), (32, 1), (32, 2)]
    assert "starting" not in pmam(*command)


def test_a_system_that_cannot_be_trained_is_found_before_the_first_is(data_file, tmp_path):
    with pytest.raises(InputError, match="reads stored embeddings"):
        pipeline.sweep(["demo", "baseline"], data_file, tmp_path, overrides=QUICK[-1:])
    assert {path.name.partition("-")[0] for path in tmp_path.glob("demo/*/stages/*-*")} == {"initial"}
