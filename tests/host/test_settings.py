"""Which of our settings the stock trainer takes."""

import pytest
import yaml

from pmam_plugin.config import Config, load_config
from pmam_plugin.config.loading import setting_keys
from pmam_plugin.errors import InputError
from pmam_plugin.host.settings import (
    HONOURED,
    STOCK_DEFAULTS,
    adapt_loading,
    adapted_training,
    is_within,
    refuse_what_would_be_ignored,
)


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ({}, [], {"batch_size": [4, 2, 4, 6, 6], "n_epochs": 45, "accumulate_batches": 1, "validation_interval": 1}),
        ({"n_epochs": 80, "batch_size": [2] * 5}, [], {"batch_size": [2] * 5, "n_epochs": 80, "epoch_decay": 100}),
        (
            {"n_epochs": 80},
            ["finetune.full.epochs=7", "runtime.accumulate=2"],
            {"batch_size": [2, 1, 2, 3, 3], "n_epochs": 22, "accumulate_batches": 2},
        ),
    ],
)
def test_the_presets_batch_and_schedule_hold_unless_the_user_sets_theirs(theirs, ours, expected):
    config = load_config("pmam", ours)
    refuse_what_would_be_ignored(config)
    assert adapted_training(STOCK_DEFAULTS | {"accumulate_batches": 1} | theirs, config).items() >= expected.items()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("finetune.self_training=true", "cannot honour finetune.self_training"),
        ("finetune.augment.mixup=0", "cannot honour finetune.augment.mixup"),
        ("postprocess.median.fixed={}", "cannot honour postprocess.median.fixed"),
        ("max_clips=4", "cannot honour max_clips"),
        ("max_unlabelled_hours=1", "cannot honour max_unlabelled_hours"),
        ("mixtures.per_clip={strong: 1}", "cannot honour mixtures.per_clip.strong"),
        ("model.padding=masked", "cannot honour model.padding"),
        ("model.local_windows={teacher_step: 1}", "cannot honour model.local_windows.teacher_step"),
        ("postprocess.sebb={tune: false, grid: {a: [1]}}", "cannot honour postprocess.sebb.grid.a"),
        ("runtime.precision=fp16", "cannot honour runtime.precision"),
        ("runtime.accumulate=3", "Change finetune.batch or runtime.accumulate"),
        ("finetune.full.steps_per_epoch=9", "the same steps_per_epoch"),
    ],
)
def test_a_setting_that_the_stock_trainer_would_ignore_is_refused(setting, message):
    config = load_config("pmam", [setting])
    with pytest.raises(InputError, match=message):
        refuse_what_would_be_ignored(config)
        adapted_training(STOCK_DEFAULTS | {"accumulate_batches": 1}, config)


def test_every_setting_is_on_the_list_or_is_refused(monkeypatch):
    keys, config = list(setting_keys(Config)), load_config("pmam")
    assert set(HONOURED) <= set(keys)
    monkeypatch.setattr(Config, "value_at", lambda *_: "a value of the user's")
    refused = []
    for key in [*keys, "finetune.full.next_years_rate", "model.next_years_part", "runtime.next_years_device"]:
        try:
            refuse_what_would_be_ignored(config.model_copy(update={"by_hand": frozenset([key])}))
        except InputError as error:
            assert f"cannot honour {key}." in str(error)
            refused.append(key)
    assert [key for key in keys if key not in refused] == [key for key in keys if is_within(key, HONOURED)]
    assert len(set(refused) - set(keys)) == 3
    assert {"classes", "max_clips", "selection.score", "finetune.head.weight_decay", "runtime.nodes"} <= set(refused)


def test_the_seed_and_the_loading_reach_the_stock_config():
    config = load_config("pmam", ["seed=7", "embeddings=mine", "runtime={workers: 3, inference_batch: 5}"])
    stock = {"training": STOCK_DEFAULTS | {"accumulate_batches": 1, "seed": 42}, "pretrained": {"model": "beats"}}
    stock["training"] = adapted_training(stock["training"], config)
    adapt_loading(stock, config, evaluation=False)
    assert stock["training"].items() >= {"seed": 7, "num_workers": 3, "batch_size_val": 5}.items()
    assert stock["pretrained"] == {"extracted_embeddings_dir": "mine", "model": ""}


def test_an_existing_pretraining_cannot_be_changed(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"pretrain": {"epochs": 3}}))
    refuse_what_would_be_ignored(load_config("pmam", [f"start_from={tmp_path}", "pretrain.epochs=3"]))
    with pytest.raises(InputError, match=r"was trained with pretrain\.epochs=3, not 4"):
        refuse_what_would_be_ignored(load_config("pmam", [f"start_from={tmp_path}", "pretrain.epochs=4"]))
