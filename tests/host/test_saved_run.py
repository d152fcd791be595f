"""What is taken from a checkpoint of the stock trainer, and which folder a run continues in."""

import copy

import pytest
import torch
from conftest import quick_config

from pmam_plugin.config import load_config
from pmam_plugin.errors import InputError
from pmam_plugin.host.saved_run import SavedRun
from pmam_plugin.host.version_folder import VersionFolder

STOCK = {
    "pretrained": {"model": "beats"},
    "training": {"seed": 5, "n_epochs": 4, "epoch_decay": 0, "const_max": 1.7, "num_workers": 6},
    "data": {"weak_tsv": "/exp/lists/weak_tsv.tsv", "fs": 16_000},
    "net": {"median_filter": [3]},
}


def saved_run(folder, stock, **entries):
    torch.save({"hyper_parameters": stock, **entries}, folder / "last.ckpt")
    return SavedRun.read(folder / "last.ckpt")


@pytest.fixture
def without_record(tmp_path):
    """As --pmam wrote checkpoints before they had a record."""
    config = quick_config("seed=5")
    return saved_run(
        tmp_path, STOCK | {"pmam": {"config": config.model_dump(mode="json"), "by_hand": [*config.by_hand]}}
    )


def test_a_checkpoint_without_a_record_still_gives_its_run(without_record, tmp_path):
    assert without_record.has_our_schedule
    assert without_record.stock_config()["training"] == STOCK["training"] | {"const_max": 2}
    assert saved_run(tmp_path, STOCK).has_clean_lists
    assert not saved_run(tmp_path, STOCK | {"data": {"weak_tsv": "/data/weak.tsv"}}).has_clean_lists
    with pytest.raises(InputError, match="needs a newer pmam_plugin"):
        saved_run(tmp_path, STOCK, pmam_plugin={"format": 2})


def test_only_the_machines_settings_of_a_checkpoint_can_be_changed(without_record):
    config = without_record.config_with(load_config("demo", ["seed=5", "runtime.workers=3"]), names_preset=True)
    assert (config.seed, config.runtime.workers, config.runtime.precision) == (5, 3, "fp32")
    for setting in ("seed=7", "pretrain.epochs=9", "decode.temperature=2", "runtime.accumulate=2"):
        with pytest.raises(InputError, match=f"was trained with {setting.partition('=')[0]}"):
            without_record.config_with(load_config("demo", [setting]), names_preset=False)
    with pytest.raises(InputError, match="leave the preset out"):
        without_record.config_with(load_config("pmam"), names_preset=True)


def test_a_stock_config_may_move_the_data_of_a_run_but_not_change_its_training(without_record):
    given = copy.deepcopy(STOCK)
    given["data"]["weak_tsv"], given["training"]["num_workers"] = "moved.tsv", 1
    without_record.refuse_changes(given, given, "conf.yaml")
    given["training"]["seed"] = 42
    with pytest.raises(InputError, match=r"conf\.yaml: has training\.seed: 42, but .* was trained with 5"):
        without_record.refuse_changes(given, given, "conf.yaml")
    tested = without_record.on_the_data_of(given)
    assert (tested["data"], tested["training"]["num_workers"], tested["training"]["seed"]) == (given["data"], 1, 5)


def test_only_the_same_command_continues_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.delenv("SLURM_RESTART_COUNT", raising=False)
    first, second = VersionFolder.new(tmp_path), VersionFolder.new(tmp_path)
    first.record_command("seed 1")
    second.record_command("seed 2")
    (first.path / "hpc_ckpt_1.ckpt").touch()

    def found():
        return [VersionFolder.of_earlier_attempt(tmp_path, f"seed {seed}") for seed in (1, 2, 3)]

    assert found() == [first, None, None]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert found() == [first, second, None]
    monkeypatch.setenv("SLURM_JOB_ID", "18")
    assert found() == [first, None, None]
