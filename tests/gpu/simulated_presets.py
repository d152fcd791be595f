"""Whole runs of every preset, narrowed. test_simulated.py runs these on the simulated GPU."""

import pytest
import simulated_gpu
import torch
from safetensors.torch import load_file

from pmam_plugin import Detector, cli, pipeline
from pmam_plugin.config import load_config
from pmam_plugin.config.loading import preset_names
from pmam_plugin.demo import make_corpus
from pmam_plugin.kernels import cuda_graph, switch
from pmam_plugin.models.backbones import atst, efficientnet, passt

WARM_UP = 0  # so the second step is recorded, and its graph has to outlast a validation
SHORT = [
    "pretrain={epochs: 2, steps_per_epoch: 2, batch_size: 2, prototypes: {count: 4, sample_frames: 300, pca: 8}}",
    "finetune={head: {epochs: 0}, full: {epochs: 2, steps_per_epoch: 2, warmup_epochs: 0}, validate_every: 1}",
    "finetune.batch={strong: 1, synth: 1, weak: 1, unlabeled: 1}",
    "postprocess.sebb={tune: false, candidates: {}}",
    "report=false",
    "runtime.workers=0",
]
STAND_IN = "model.backbone={name: tiny, weights: null, options: {width: 24}}"
BIRDNET_FRAMES = "model.frame_length=0.04"  # its own do not fit the backbone that stands in for BirdNET
MORE = {
    "pmam": ["pretrain.iterations=2", "finetune.head={epochs: 1, steps_per_epoch: 2}", "report=true"],
    "pmam_released": ["model.local_windows={length: 0.62, teacher_step: 0.25, inference_step: 0.21}"],
    "birds_quick": [BIRDNET_FRAMES],
    "birds": [f"partner.{setting}" for setting in (*SHORT[1:3], STAND_IN, BIRDNET_FRAMES)],
    "pmam_atst": ["model.backbone.options.layers=2"],
    "small": ["self_training_rounds=1"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """With narrow backbones that have random weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graph, "WARM_UP", WARM_UP)
        for module, kind in ((passt, passt.Passt), (atst, atst.Atst)):
            patch.setattr(module, "WIDTH", 24)
            patch.setattr(module, "HEADS", 2)
            patch.setattr(kind, "width", 24)
        patch.setattr(passt, "BLOCKS", 3)
        patch.setattr(passt.Passt.__init__, "__defaults__", (2,))
        for kind in (passt.Passt, atst.Atst, efficientnet.EfficientNet):
            patch.setattr(kind, "pretrained", classmethod(lambda cls, _, **options: cls(**options)))
        clips = {"strong": 2, "synth": 2, "weak": 2, "unlabeled": 6, "synth_val": 3, "test": 3}
        yield make_corpus(tmp_path_factory.mktemp("data") / "corpus", clips, seconds=1)


def narrowed(preset, *overrides):
    whole = load_config(preset)
    model, narrow = whole.model, []
    if model.backbone.name not in ("passt", "atst", "efficientnet", "tiny"):  # the others are frozen, and run once
        narrow.append(STAND_IN)
    if model.cnn:
        narrow.append("model.cnn={channels: [4, 4, 8], pooling: [[2, 4], [2, 4], [1, 2]]}")
    if model.architecture == "crnn":
        narrow.append("model={recurrent_width: 8, recurrent_layers: 1}")
    else:
        narrow.append("model={width: 24, context: {heads: 2, blocks: 1}}")
    narrow.append(f"pretrain.iterations={min(whole.pretrain.iterations, 1)}")
    narrow.append(f"pretrain.held_out_clips={min(whole.pretrain.held_out_clips, 2)}")
    return load_config(preset, [*SHORT, *narrow, *MORE.get(preset, []), *overrides])


def trained(preset, data, out, *overrides):
    """The weights, and how many graphs were recorded."""
    simulated_gpu.state.captures = 0
    results = pipeline.run(narrowed(preset, *overrides), data, out)
    assert results["hardware"]["accelerator"] == "cuda"
    return load_file(min(out.glob("model/**/model.safetensors"))), simulated_gpu.state.captures


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_is_replayed_exactly_and_its_weights_stay_where_they_are(preset, data, tmp_path, monkeypatch):
    addresses, call = {}, cuda_graph.Replay.__call__

    def watched(replay, inputs):
        now = [parameter.data_ptr() for parameter in replay.network.parameters()]
        assert addresses.setdefault(replay, now) == now
        return call(replay, inputs)

    monkeypatch.setattr(cuda_graph.Replay, "__call__", watched)
    monkeypatch.setattr(switch, "TOLERANCE", 0)
    monkeypatch.setattr(switch, "_failed", ())
    trained(preset, data, tmp_path)
    assert addresses and all(replay.recording for replay in addresses)
    assert switch.is_on("cuda_graph")


@pytest.mark.parametrize("preset", ["baseline", "mat_sed"])
def test_a_replayed_run_gives_the_weights_of_a_called_one_to_the_bit(preset, data, tmp_path):
    replayed, graphs = trained(preset, data, tmp_path / "replayed")
    called, none = trained(preset, data, tmp_path / "called", "runtime.cuda_graph=false")
    assert graphs and not none
    assert not [name for name in called if not torch.equal(called[name], replayed[name])]


def test_the_other_commands(data, tmp_path):
    run, audio = tmp_path / "run", data.parent / "unlabeled"
    trained("pmam_atst", data, run, "runtime.precision=fp16")
    assert Detector.load(run).members[0].device.type == "cuda"
    for command in (
        ["predict", run, audio, "--out", tmp_path / "predicted"],
        ["suggest", run, audio, "--out", tmp_path / "suggested", "--minutes", 0.02],
        ["ensemble", run, run, "--data", data, "--out", tmp_path / "ensemble", "--set", "runtime.workers=0"],
    ):
        cli.app(list(map(str, command)), standalone_mode=False)
