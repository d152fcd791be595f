import itertools
import json
import math

import pytest
import torch
from conftest import random_batch, tiny_model

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import ContextSettings
from pmam_plugin.config.settings import MaskSettings
from pmam_plugin.errors import InputError
from pmam_plugin.kernels import attention
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.models import context
from pmam_plugin.models.building import add_heads
from pmam_plugin.models.masking import BlockMask
from pmam_plugin.models.pooling import AttentionPooling, linear_softmax, resample_time
from pmam_plugin.models.position_norm import PositionNorm
from pmam_plugin.models.storage import load_model, save_model, weights_are_intact

GRID = FrameGrid(32_000, 320, 200)


@pytest.mark.parametrize(("fast", "chunk"), [(True, 3), (True, 256), (False, 256)])
def test_relative_attention_follows_transformer_xl(monkeypatch, fast, chunk):
    monkeypatch.setattr(attention, "QUERY_CHUNK", chunk)
    length, width, heads, size = 7, 8, 2, 4
    layer, frames = context.RelativeAttention(width, heads), torch.randn(1, length, width)
    for bias in (layer.content_bias, layer.position_bias):
        torch.nn.init.normal_(bias)
    q, k, v = layer.qkv(frames[0]).view(length, 3, heads, size).unbind(1)
    scores = torch.empty(heads, length, length)
    for h, i, j in itertools.product(range(heads), range(length), range(length)):
        angles = [(i - j) / 10_000 ** (2 * n / width) for n in range(width // 2)]
        r = layer.position(torch.tensor([*map(math.sin, angles), *map(math.cos, angles)])).view(heads, size)[h]
        scores[h, i, j] = (q[i, h] + layer.content_bias[h, 0]) @ k[j, h] + (q[i, h] + layer.position_bias[h, 0]) @ r
    expected = layer.output(torch.einsum("hij,jhd->ihd", (scores / math.sqrt(size)).softmax(-1), v).flatten(1))
    with speedups(fast):
        actual = layer(frames, context.distance_encoding(length, width, frames.device), None)[0]
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(output.square().sum(), layer.position.weight) for output in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("convolution", [0, 3])
def test_a_width_that_the_heads_do_not_divide_is_refused_when_the_network_is_built(convolution):
    with pytest.raises(InputError, match=r"width \(50\) must be even and a multiple of its 12 heads"):
        context.TransformerXl(50, ContextSettings(convolution_frames=convolution))


def test_padding_does_not_change_the_context_of_real_frames():
    network, frames = context.TransformerXl(16, ContextSettings(heads=2)), torch.randn(1, 20, 16)
    valid = (torch.arange(20) < 12)[None]
    torch.testing.assert_close(network(frames, valid)[:, :12], network(frames[:, :12], valid[:, :12]))


def test_attention_pooling_is_multi_head_attention_from_one_query():
    pooling, tokens = AttentionPooling(12, 3), torch.randn(4, 5, 12)
    torch.nn.init.normal_(pooling.query)
    keys, values = (layer(tokens).view(4, 5, 3, 4) for layer in (pooling.key, pooling.value))
    weights = (torch.einsum("hd,bphd->bhp", pooling.query, keys) / 2).softmax(-1)
    expected = pooling.output(torch.einsum("bhp,bphd->bhd", weights, values).flatten(1))
    torch.testing.assert_close(pooling(tokens), expected)


def test_resampling_and_linear_softmax_by_hand():
    ramp = torch.tensor([0.0, 4, 8, 0]).view(1, 4, 1)
    assert resample_time(ramp, 8).flatten().tolist() == [0, 1, 3, 5, 7, 6, 2, 0]
    assert resample_time(ramp, 2).flatten().tolist() == [2, 4]
    scores = torch.tensor([0.2, 0.8, 1.0]).view(1, 3, 1)
    assert linear_softmax(scores, torch.tensor([[True, True, False]])).item() == pytest.approx(0.68)


def test_position_norm_removes_what_depends_on_position_alone():
    features = 3 * torch.randn(64, 10, 4) + 50 * torch.randn(10, 4)
    norm = PositionNorm(features.shape[1:])
    norm.fit(features.split(10))
    assert norm(features).mean(0).abs().max() < 1e-4
    torch.testing.assert_close(norm(features).flatten(0, 1).std(0), torch.ones(4), atol=0.01, rtol=0)


def test_masks_are_whole_blocks_and_the_stated_share_of_real_frames():
    valid = torch.arange(200) < torch.tensor([[200], [80]])
    masked = BlockMask(4, GRID, MaskSettings()).draw(valid)
    assert masked.sum(1).tolist() == [150, 60]
    assert set(masked.view(2, 20, 10).sum(2).flatten().tolist()) == {0, 10}
    assert not (masked & ~valid).any()


def test_masked_frames_cannot_reach_the_context_network():
    mask = BlockMask(4, GRID, MaskSettings())
    frames, valid = torch.randn(3, 200, 4, requires_grad=True), torch.arange(200) < torch.tensor([[200], [80], [5]])
    masked = mask.draw(valid)
    (gradient,) = torch.autograd.grad(mask(frames, masked, valid).sum(), frames)
    assert not gradient[masked].any()
    assert gradient[~masked].all()
    assert mask(frames.masked_fill(masked[..., None], math.nan), masked, valid).isfinite().all()


def test_the_released_mask_replaces_swaps_and_keeps_its_shares():
    mask = BlockMask(1, GRID, MaskSettings(ratio=0.8, random_share=0.05, kept_share=0.05))
    frames, valid = torch.randn(200, 200, 1), torch.ones(200, 200, dtype=torch.bool)
    masked = mask.draw(valid)
    output = mask(frames, masked, valid)[masked]
    assert (output == mask.token).float().mean().item() == pytest.approx(0.9, abs=0.01)
    assert (output == frames[masked]).float().mean().item() == pytest.approx(0.05, abs=0.01)


def test_a_swapped_frame_gets_any_frame_of_the_batch_but_padding():
    mask = BlockMask(1, GRID, MaskSettings(ratio=0.5, random_share=1))
    frames, valid = torch.arange(400.0).view(2, 200, 1), torch.arange(200) < torch.tensor([[200], [100]])
    masked = mask.draw(valid)
    donors = mask(frames, masked, valid)[0, masked[0], 0].long()
    assert valid.flatten()[donors].all()
    assert masked.flatten()[donors].any()
    assert (donors >= 200).any()


def test_without_a_mask_every_real_frame_is_predicted():
    mask, frames, valid = (
        BlockMask(4, GRID, MaskSettings(ratio=0)),
        torch.randn(1, 200, 4),
        torch.arange(200)[None] < 90,
    )
    assert torch.equal(mask.draw(valid), valid)
    assert torch.equal(mask(frames, valid, valid), frames)


def test_local_windows_are_averaged_half_and_half_with_the_whole_clip():
    encoder = tiny_model("model.cnn=null", "model.local_windows={length: 1.2}").trunk.encoder.eval()
    mel = torch.randn(1, 200, 40)

    def project(part):
        return encoder.backbone_projection(encoder.norm(encoder.backbone(part)))

    early, late = project(mel[:, :120]), project(mel[:, 80:])
    local = torch.cat([early[:, :20], (early[:, 20:] + late[:, :10]) / 2, late[:, 10:]], 1)
    torch.testing.assert_close(encoder(mel, window_step=0.8), (project(mel) + local) / 2)
    torch.testing.assert_close(encoder(mel), project(mel))


@pytest.mark.parametrize(
    "override", ["seed=1", "model.cnn=null", "model.feature_norm=position", "model.local_windows={length: 1}"]
)
def test_a_reloaded_model_gives_the_same_scores(tmp_path, override):
    model, audio, valid = tiny_model(override), torch.randn(2, 32_000), torch.ones(2, 50, dtype=torch.bool)
    for value in model.state_dict().values():
        value += torch.rand_like(value) * 0.01 if value.is_floating_point() else 0
    save_model(model, tmp_path)
    assert torch.equal(
        load_model(tmp_path).eval().detect(audio, valid).logits, model.eval().detect(audio, valid).logits
    )


def test_the_frame_classifier_can_start_from_a_bias():
    assert add_heads(tiny_model().trunk, ["a", "b"], frame_bias=-4).heads["frames"].bias.tolist() == [-4, -4]


def test_a_mel_that_the_dataset_made_stands_for_the_audio():
    model = tiny_model().eval()
    batch = random_batch(model.trunk.grid, 2)
    with_mel = batch._replace(audio=batch.audio[:, :0], mel=model.trunk.mel(batch.audio))
    assert torch.equal(model.detect_batch(with_mel).logits, model.detect_batch(batch).logits)


def test_a_newer_or_damaged_model_is_refused(tmp_path):
    save_model(tiny_model(), tmp_path)
    weights = tmp_path / "model.safetensors"
    assert weights_are_intact(weights)
    weights.write_bytes(weights.read_bytes()[:-1000] + bytes(1000))
    assert not weights_are_intact(weights)
    with pytest.raises(InputError, match="not those that were saved"):
        load_model(tmp_path)
    weights.write_bytes(b"cut")
    with pytest.raises(InputError, match=r"model\.safetensors: missing, damaged"):
        load_model(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="needs a newer pmam_plugin"):
        load_model(tmp_path)
