import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from conftest import quick_config
from safetensors.torch import load_file, save_file

from pmam_plugin.config.model import BackboneSettings
from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones import load_backbone
from pmam_plugin.models.backbones.whisper_resnet import CONTRAST
from pmam_plugin.models.building import build_trunk
from pmam_plugin.models.front_ends import BaselineMel, FrontEnd, KaldiMel, PasstMel, WhisperMel
from pmam_plugin.models.storage import build_model, describe_model


def load(name, weights, **options):
    return load_backbone(BackboneSettings(name=name, weights=weights and str(weights), options=options))


@pytest.mark.filterwarnings("ignore")
def test_passt_mel_and_features_equal_hear21passts(passt_file):
    from hear21passt.models.passt import get_model
    from hear21passt.models.preprocess import AugmentMelSTFT

    audio = torch.randn(1, 320_000) * torch.linspace(0, 0.1, 320_000)
    their_mel = AugmentMelSTFT(fmin_aug_range=10, fmax_aug_range=2000).eval()(audio / audio.abs().max())
    theirs = get_model("passt_s_swa_p16_128_ap476", pretrained=False).eval()
    theirs.load_state_dict(torch.load(passt_file))
    seen = {}
    theirs.blocks[9].register_forward_hook(lambda _, __, output: seen.update(block_10=output))
    theirs.norm.register_forward_hook(lambda _, __, output: seen.update(last=output))
    ours = load("passt", passt_file).eval()
    with torch.no_grad():
        theirs(their_mel[:, None])
        mel = ours.front_end(audio)
        frames, last = ours.frames_and_tagging_input(mel)
        assert torch.equal(ours(mel), frames)
    torch.testing.assert_close(mel, their_mel.mT, atol=1e-4, rtol=0)
    assert frames.shape == (1, 100, 12, 768)
    assert torch.equal(frames[:, 99], frames[:, 98])
    for mine, tokens in ((frames[:, :99], seen["block_10"]), (last, seen["last"])):
        torch.testing.assert_close(mine, tokens[:, 2:].reshape(1, 12, 99, 768).transpose(1, 2), atol=1e-4, rtol=1e-4)


def test_passt_never_falls_back_to_random_weights(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(InputError, match=r"ap\.476-swa\.pt and save it as .*swa\.pt"):
        load("passt", None)
    with pytest.raises(InputError, match=r"absent\.pt"):
        load("passt", tmp_path / "absent.pt")
    torch.save({"cls_token": torch.zeros(1, 1, 768)}, tmp_path / "part.pt")
    with pytest.raises(InputError, match=r"part\.pt: not a state dict"):
        load("passt", tmp_path / "part.pt")
    torch.save({"code": InputError("an object")}, tmp_path / "pickle.pt")
    with pytest.raises(InputError, match="only weights"):
        load("passt", tmp_path / "pickle.pt")


def test_hooks_on_the_blocks_fire_and_options_that_the_weights_fix_are_refused(whisper_folder):
    backbone, seen = load("whisper", whisper_folder, width=32), []
    for block in backbone.blocks:
        block.register_forward_hook(lambda _, __, output: seen.append(output))
    assert backbone(torch.randn(1, 100, 80)) is seen[2]
    with pytest.raises(InputError, match="its weights have heads = 2, so that option cannot be 4"):
        load("whisper", whisper_folder, heads=4)


@pytest.mark.parametrize(
    ("kind", "band"),
    [(PasstMel, (0, 15_000)), (WhisperMel, (0, 8000)), (KaldiMel, (20, 8000)), (BaselineMel, (0, 8000))],
)
def test_a_front_end_knows_its_band_to_within_a_bin(kind, band):
    front_end = kind()
    assert front_end.band == pytest.approx(band, abs=front_end.sample_rate / front_end.fft_size)


def test_a_front_end_knows_its_bands_centres_even_if_some_filters_are_empty():
    filters = torch.tensor([[0.0, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 0, 0, 1, 3]]).T
    assert FrontEnd(800, 4, torch.ones(8), filters).centres.tolist() == [150, 150, 375]


def test_a_backbone_states_its_own_shortest_clip():
    backbone = load("tiny", None)
    with pytest.raises(InputError, match="takes from 1 to"):
        backbone.check_clip_length(0.5)
    backbone.min_seconds = 0.2
    backbone.check_clip_length(0.5)


def test_whisper_equals_transformers_on_30_seconds_and_runs_on_less(whisper_folder):
    audio = torch.randn(1, 480_000) * torch.linspace(0, 0.1, 480_000)
    features = transformers.WhisperFeatureExtractor()(audio[0].numpy(), sampling_rate=16_000, return_tensors="pt")
    theirs = transformers.WhisperModel.from_pretrained(whisper_folder).encoder.eval()
    ours = load("whisper", whisper_folder, layers=2)
    with torch.no_grad():
        mel = ours.front_end(audio)
        torch.testing.assert_close(mel, features.input_features.mT, atol=1e-4, rtol=0)
        expected = theirs(mel.mT, output_hidden_states=True).hidden_states[2]
        torch.testing.assert_close(ours(mel), expected, atol=1e-3, rtol=1e-4)
        assert ours(mel[:, :1000]).shape == (1, 500, 32)


def test_a_whisper_file_that_lacks_weights_is_refused(whisper_folder, tmp_path):
    (tmp_path / "config.json").write_text((whisper_folder / "config.json").read_text())
    state = load_file(whisper_folder / "model.safetensors")
    del state["model.encoder.conv1.weight"]
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks encoder\.conv1\.weight"):
        load("whisper", tmp_path)


def test_whisper_resnet_is_whisper_beside_timms_resnet_on_a_grey_picture(whisper_folder, tmp_path):
    theirs = timm.create_model("resnet18", zero_init_last=False).eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    ours = load("whisper_resnet", whisper_folder, layers=2, resnet_weights=str(tmp_path)).eval()
    mel = ours.front_end(torch.randn(1, 40_960) * torch.linspace(0, 0.1, 40_960))
    with torch.no_grad():
        picture = (mel - mel.mean()).mT.expand(1, 3, -1, -1) * CONTRAST
        second, third = theirs.forward_intermediates(picture, [2, 3], intermediates_only=True)
        maps = (second.unflatten(2, (2, -1)).mean(3).flatten(1, 2), third.mean(2))
        stretched = [torch.nn.functional.interpolate(part, 128, mode="linear").mT for part in maps]
        expected = torch.cat([load("whisper", whisper_folder, layers=2)(mel), *stretched], 2)
        torch.testing.assert_close(ours(mel), expected, atol=1e-3, rtol=1e-4)
    assert ours.width == expected.shape[2]
    assert "resnet_weights" not in ours.options

    save_file({k: v for k, v in theirs.state_dict().items() if "layer3" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"cannot load this timm model.*layer3"):
        load("whisper_resnet", whisper_folder, resnet_weights=str(tmp_path))


def test_a_hub_that_cannot_be_reached_says_how_to_supply_the_model(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"pass model\.backbone\.weights=FOLDER"):
        load("whisper", "not/cached")


def test_names_and_options_are_corrected():
    with pytest.raises(InputError, match="Did you mean 'whisper'"):
        load("wisper", None)
    with pytest.raises(InputError, match="Did you mean 'layers'"):
        load("tiny", None, layer=1)


@pytest.mark.parametrize("kind", [PasstMel, WhisperMel])
def test_front_ends_stay_in_fp32_take_silence_and_know_their_decibels(kind):
    front_end, audio = kind(), torch.randn(2, 32_000)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = front_end(audio)
    assert torch.equal(mixed, front_end(audio))
    assert front_end(torch.zeros(1, 32_000)).isfinite().all()
    power = torch.ones(1, 1, 1)
    assert np.isclose(
        (front_end.compress(10 * power) - front_end.compress(power)).item(), 10 * front_end.per_db, atol=1e-4
    )


def test_ast_equals_transformers(tmp_path):
    config = transformers.ASTConfig(hidden_size=24, num_hidden_layers=3, num_attention_heads=2, intermediate_size=40)
    theirs = transformers.ASTForAudioClassification(config).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    theirs.save_pretrained(tmp_path)
    audio = torch.randn(1, 160_000) * torch.linspace(0, 0.1, 160_000)
    features = transformers.ASTFeatureExtractor()(
        audio[0].numpy(), sampling_rate=16_000, return_tensors="pt"
    ).input_values
    with pytest.raises(InputError, match="its weights have mlp = 40"):
        load("ast", tmp_path, mlp=3072)
    ours = load("ast", tmp_path, layers=2)
    with torch.no_grad():
        mel = ours.front_end(audio)
        torch.testing.assert_close(mel, features[:, :1000], atol=1e-3, rtol=0)
        tokens = theirs(features, output_hidden_states=True).hidden_states[2]
        torch.testing.assert_close(
            ours(mel), tokens[:, 2:].view(1, 12, 101, 24).transpose(1, 2)[:, :100], atol=1e-3, rtol=0
        )


def test_beats_from_a_checkpoint_gives_speechbrains_features(beats_file):
    from speechbrain.lobes.models.beats import BEATs

    audio, ours = torch.randn(2, 48_000) * 0.1, load("beats", beats_file).eval()
    with torch.no_grad():
        torch.testing.assert_close(
            ours.embed(audio), BEATs(str(beats_file))(audio, torch.ones(2))[0], atol=1e-3, rtol=0
        )
        assert ours(ours.front_end(audio)).shape == (2, 18, 8, 32)
    with pytest.raises(InputError, match="BEATs needs its checkpoint"):
        load("beats", None)


def test_beats_gets_no_step_from_padding_unless_it_was_stored_in_format_1(beats_file):
    from speechbrain.lobes.models.beats import BEATs

    audio = torch.randn(1, 64_000) * 0.1
    trunk = build_trunk(quick_config("model.cnn=null").model, 4, load("beats", beats_file)).eval()
    description = describe_model(trunk)
    description["settings"]["backbone"]["name"] = "beats"
    with torch.no_grad():
        theirs = BEATs(str(beats_file))(audio, torch.ones(1))[0]
        torch.testing.assert_close(trunk.backbone.embed(audio), theirs, atol=1e-3, rtol=0)
        assert build_model(description).backbone.embed(audio).shape[1] == 24 * 8
        del description["settings"]["backbone"]["options"]["padded_step"]
        migrated = build_model(description | {"format": 1})
        assert migrated.backbone.embed(audio).shape[1] == 25 * 8
    assert describe_model(migrated)["settings"]["backbone"]["options"]["padded_step"]


def test_building_beats_leaves_tf32_off():
    program = """
import os, torch
from pmam_plugin.models.backbones.beats import _library
_library()
print(torch.backends.cuda.matmul.allow_tf32, "SB_DISABLE_QUIRKS" in os.environ)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "False"]


def test_stored_tokens_resume_to_the_same_features(whisper_folder, passt_file):
    for backbone in (load("whisper", whisper_folder), load("passt", passt_file)):
        mel, blocks = backbone.front_end(torch.randn(1, 32_000)), backbone.frozen_blocks(2)
        with torch.no_grad():
            resumed = backbone.resume(backbone.run_blocks(backbone.tokens(mel), 0, blocks), blocks, mel)
            torch.testing.assert_close(resumed, backbone.frames_and_tagging_input(mel))
        assert blocks == len(backbone.layer_groups()) - 2
