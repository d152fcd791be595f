"""ATST-Frame and BEATs from checkpoints in PretrainedSED's format, with random weights."""

import os
import subprocess
import sys

import pytest
import torch
import torchaudio
from conftest import BEATS_CONFIG, random_batch

from pmam_plugin.config import load_config
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones import beats
from pmam_plugin.models.backbones.atst import Atst
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.training.mean_teacher import MeanTeacher

TORCH_NAMES = {
    "self_attn.in_proj_weight": "attn.qkv.weight",
    "self_attn.out_proj": "attn.proj",
    "linear1": "mlp.fc1",
    "linear2": "mlp.fc2",
}

THEIR_PROGRAM = """
import sys, torch
from models.atstframe.ATSTF_wrapper import ATSTWrapper
from models.beats.BEATs_wrapper import BEATsWrapper
from models.prediction_wrapper import PredictionsWrapper
torch.manual_seed(0)
torch.set_grad_enabled(False)
network = PredictionsWrapper({"atst": ATSTWrapper, "beats": BEATsWrapper}[sys.argv[1]]()).eval()
for parameter in network.parameters():
    parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
state = {name.replace("model.beats.", "model.model."): value for name, value in network.state_dict().items()}
torch.save(state, sys.argv[2] + "/weights.pt")
clips = [torch.randn(1, samples) * torch.linspace(0, 0.2, samples) for samples in (160_000, 64_000)]
torch.save([(audio, network.model(network.mel_forward(audio))) for audio in clips], sys.argv[2] + "/outputs.pt")
"""


@pytest.fixture(scope="module")
def atst(tmp_path_factory):
    """Two blocks as torch's own layers, and a file of them."""
    torch.manual_seed(0)
    options = {"activation": "gelu", "layer_norm_eps": 1e-6, "batch_first": True, "norm_first": True}
    blocks = [torch.nn.TransformerEncoderLayer(768, 12, 3072, **options).eval() for _ in range(2)]
    state = {
        "mask_embed": torch.randn(1, 1, 768),
        "pos_embed": torch.randn(1, 251, 768),
        "patch_embed.patch_embed.weight": torch.randn(768, 256) / 16,
        "patch_embed.patch_embed.bias": torch.randn(768),
        "norm_frame.weight": torch.randn(768),
        "norm_frame.bias": torch.randn(768),
    }
    for number, block in enumerate(blocks):
        for name, value in block.state_dict().items():
            for torchs, theirs in TORCH_NAMES.items():
                name = name.replace(torchs, theirs)
            if name != "self_attn.in_proj_bias":  # ATST has none, and torch's starts at zero
                state[f"blocks.{number}.{name}"] = value
    path = tmp_path_factory.mktemp("atst") / "ATST-F_strong_1.pt"
    torch.save({f"model.atst.{name}": value for name, value in state.items()} | {"weak_head.bias": torch.ones(9)}, path)
    return path, state, blocks


@torch.no_grad()
def test_atst_is_torchaudios_mel_and_torchs_transformer(atst):
    path, state, blocks = atst
    audio = torch.randn(1, 32_000) * torch.linspace(0, 1, 32_000) ** 6
    power = torchaudio.transforms.MelSpectrogram(16_000, 1024, 1024, 160, 60, 7800, n_mels=64)(audio)[..., :200]
    decibels = torchaudio.transforms.AmplitudeToDB(top_db=80)(power).clamp(-50, 80)
    mel = (decibels + 79.6482) / (50.6842 + 79.6482) * 2 - 1
    patches = torch.stack([mel[:, :, start : start + 4].flatten(1) for start in range(0, 200, 4)], 1)
    tokens = patches @ state["patch_embed.patch_embed.weight"].T + state["patch_embed.patch_embed.bias"]
    tokens = torch.nn.Sequential(*blocks)(tokens + state["pos_embed"][:, 1:51])
    expected = torch.nn.functional.layer_norm(tokens, [768], state["norm_frame.weight"], state["norm_frame.bias"], 1e-6)
    torch.testing.assert_close(Atst.pretrained(str(path), layers=2).embed(audio), expected, atol=1e-4, rtol=0)


def test_a_published_name_is_downloaded_and_others_are_refused(atst, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("pmam_plugin.models.convert.pretrained_sed.RELEASE", atst[0].parent.as_uri())
    assert torch.equal(Atst.pretrained(None, layers=1).norm.bias, atst[1]["norm_frame.bias"])
    with pytest.raises(InputError, match="neither a file nor one of the published ATST-F_strong_1, ATST-F_weak"):
        Atst.pretrained("BEATs_weak")
    with pytest.raises(InputError, match="not one of PretrainedSED's ATST-F checkpoints"):
        Atst.pretrained(str(atst[0]), layers=3)


def test_the_atst_preset_trains_with_a_learning_rate_that_falls_from_block_to_block(atst):
    config = load_config("pmam_atst", [f"model.backbone={{weights: {atst[0]}, options: {{layers: 2}}}}"])
    model = add_heads(build_trunk(config.model, 1), ["a", "b", "c"])
    phase = MeanTeacher(model, config.finetune, "full", None, BatchPlan([(range(3), 3)], 0))
    phase.losses(phase.draw_step(random_batch(model.trunk.grid, 3)))["loss"].backward()
    backbone = model.trunk.backbone
    assert all(parameter.grad.any() for parameter in backbone.parameters())
    rate_of = {p: group["lr"] for group in phase.configure_optimizers().param_groups for p in group["params"]}
    parts = (backbone.norm, backbone.blocks[1], backbone.blocks[0], backbone.patches)
    rates = [rate for part in parts for rate in {rate_of[parameter] for parameter in part.parameters()}]
    assert rates == pytest.approx([5e-5, 5e-5, 4e-5, 3.2e-5])


@pytest.mark.parametrize("prefix", ["model.model.", "model.beats."])
def test_beats_takes_a_state_dict_with_no_description(prefix, beats_file, tmp_path, monkeypatch):
    monkeypatch.setattr(beats, "PRETRAINED_SED_CFG", BEATS_CONFIG)
    state = {prefix + name: value for name, value in torch.load(beats_file)["model"].items()}
    torch.save(state | {"strong_head.bias": torch.ones(9)}, tmp_path / "BEATs_weak.pt")
    ours, microsofts = (beats.Beats.pretrained(str(path)) for path in (tmp_path / "BEATs_weak.pt", beats_file))
    torch.testing.assert_close(ours.state_dict(), microsofts.state_dict(), atol=0, rtol=0)


@pytest.mark.skipif("PRETRAINED_SED" not in os.environ, reason="PRETRAINED_SED names no checkout of that project")
@pytest.mark.parametrize(("name", "kind"), [("atst", Atst), ("beats", beats.Beats)])
def test_the_whole_network_equals_their_code(name, kind, tmp_path):
    subprocess.run([sys.executable, "-c", THEIR_PROGRAM, name, tmp_path], cwd=os.environ["PRETRAINED_SED"], check=True)
    backbone = kind.pretrained(str(tmp_path / "weights.pt")).eval()
    (tmp_path / "weights.pt").unlink()
    for audio, theirs in torch.load(tmp_path / "outputs.pt"):
        with torch.no_grad():
            torch.testing.assert_close(backbone.embed(audio), theirs, atol=1e-4, rtol=0)


@torch.no_grad()
def test_beats_with_fewer_layers_gives_what_those_give_inside_the_whole(beats_file):
    whole, first = (beats.Beats.pretrained(str(beats_file), **options).eval() for options in ({}, {"layers": 1}))
    outputs, audio = [], torch.randn(1, 16_000)
    whole.encoder.layers[0].register_forward_hook(lambda _, inputs, output: outputs.append(output[0].transpose(0, 1)))
    whole.embed(audio)
    torch.testing.assert_close(first.embed(audio), outputs[0])
    assert beats.Beats(**first.options).state_dict().keys() == first.state_dict().keys() < whole.state_dict().keys()
    with pytest.raises(InputError, match="has 2 layers, so layers cannot be 3"):
        beats.Beats.pretrained(str(beats_file), layers=3)
