import pytest
import torch
from conftest import edited_data, quick_config, results_of, write_tone
from safetensors.torch import load_file

from pmam_plugin import Detector, pipeline
from pmam_plugin.errors import TrainingError
from pmam_plugin.pipeline.store.stage import read_record


def test_mat_sed_runs_with_no_prototypes(data_file, tmp_path):
    results = pipeline.run(
        quick_config("pretrain={target: frames, iterations: 1}"), data_file, tmp_path, pretrain_only=True
    )
    assert list(results["timings"]) == ["initial", "pretrain-1"]


def test_the_frozen_block_cache_trains_as_without_it(whisper_folder, data_file, tmp_path):
    settings = [
        f"model.backbone={{name: whisper, weights: {whisper_folder}}}",
        "pretrain={iterations: 1, lora: {blocks: 1}, augment: {shift: 0, mixup: 0, filter_db: 0, warp: 0}}",
    ]
    trunks = []
    for cached in ("false", "true"):
        pipeline.run(
            quick_config(*settings, f"pretrain.cache_frozen={cached}"), data_file, tmp_path, pretrain_only=True
        )
        trunks.append(load_file(tmp_path / "trunk/model.safetensors")["context.blocks.0.mlp.1.weight"])
    assert 0 < (trunks[0] - trunks[1]).abs().mean() < 2e-5
    assert not list(tmp_path.rglob("tokens*"))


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


def test_silence_collapses_the_prototypes(tmp_path):
    for number in range(3):
        write_tone(tmp_path / "audio" / f"{number}.wav", pitch=0)
    (tmp_path / "data.yaml").write_text("data: {unlabeled_folder: audio, audio_max_len: 2}")
    with pytest.raises(TrainingError, match="collapsed"):
        pipeline.run(quick_config("model.feature_norm=position"), tmp_path / "data.yaml", tmp_path / "run")


def test_a_later_round_can_start_afresh_on_the_earlier_rounds_prototypes(data_file, tmp_path):
    config = quick_config("pretrain={epochs: 1, decay_epochs: 0, later_rounds: afresh}")
    stages = pipeline.run(config, data_file, tmp_path, pretrain_only=True)["stages"]
    initial, first, second = (
        load_file(tmp_path / "stages" / stage / "trunk/model.safetensors")["context.norm.weight"]
        for stage in stages[::2]
    )
    two_steps = 2 * config.pretrain.rate * 1.05  # Adam moves a weight by about its learning rate at most
    assert 0 < (second - initial).abs().max() < two_steps
    assert not torch.equal(first, second)
    assert (
        read_record(tmp_path / "stages" / stages[3] / "stage.json")["inputs"].items()
        >= {"trunk": stages[2], "layer": "pooled"}.items()
    )


def test_taking_another_runs_trunk_without_fine_tuning_embeds_nothing(data_file, tmp_path):
    settings = ["model.embed_once=true", "pretrain.iterations=0"]
    pipeline.run(quick_config(*settings), data_file, tmp_path / "first", pretrain_only=True)
    config = quick_config(f"start_from={tmp_path / 'first'}")
    assert list(pipeline.run(config, data_file, tmp_path / "second", pretrain_only=True)["timings"]) == ["initial"]
