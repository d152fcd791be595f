import itertools
import math

import pytest
import torch
from conftest import quick_config, quick_crnn, random_batch, tiny_model

from pmam_plugin.config import load_config
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import InputError
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.crnn import BidirectionalGru, DropStretch
from pmam_plugin.models.ffd import DynamicFilter
from pmam_plugin.models.macs import count_macs
from pmam_plugin.models.storage import load_model, save_model
from pmam_plugin.prediction import Scorer
from pmam_plugin.training.masked_prediction import MaskedReconstruction
from pmam_plugin.training.mean_teacher import MeanTeacher
from pmam_plugin.training.schedules import learning_rate_factor


def test_the_dynamic_filter_equals_a_naive_loop_and_so_do_its_gradients():
    layer, maps = DynamicFilter(channels=3, frames=5), torch.randn(2, 3, 5, 4, requires_grad=True)
    padded, expected = torch.nn.functional.pad(maps, (1, 1, 1, 1)), torch.zeros(2, 3, 5, 4)
    for clip in range(2):
        attention = (layer.tap_attention(maps[clip].mean(1)) / 31).softmax(0)
        by_channel = layer.excitation(maps[clip].mean((1, 2))).view(3, 9)
        for channel, frame, band in itertools.product(range(3), range(5), range(4)):
            by_band = layer.across_time(maps[clip, :, :, band].T.flatten()) * attention[:, band]
            first, second = ((k - k.mean()) / k.std(correction=0) for k in (by_band, by_channel[channel]))
            patch = padded[clip, channel, frame : frame + 3, band : band + 3].flatten()
            expected[clip, channel, frame, band] = (first * second * layer.scale[channel]) @ patch
    actual = layer(maps)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    inputs = [maps, *layer.parameters()]
    gradients = (torch.autograd.grad(output.sin().sum(), inputs) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("preset", ["baseline", "crnn", "ffd_crnn", "bigru", "pmam with ffd"])
def test_every_network_learns_in_all_its_parts_and_reloads(preset, tmp_path):
    config = quick_config("model.cnn.name=ffd") if preset == "pmam with ffd" else quick_crnn(preset)
    model = add_heads(build_trunk(config.model, 2), ["a", "b", "c"])
    batch = random_batch(model.trunk.grid)
    phase = MeanTeacher(model, config.finetune, "full", None, BatchPlan([(range(6), 6)], 0))
    phase.losses(phase.draw_step(batch))["loss"].backward()
    untouched = {name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()}
    assert all(".embedder." in name or name.endswith(("cnn_weight", ".0.bias")) for name in untouched)
    save_model(model, tmp_path)
    first, second = (Scorer(one).score_clips(batch.audio, batch.valid) for one in (model, load_model(tmp_path)))
    assert torch.equal(first, second)


def test_the_baseline_has_the_stock_networks_size_and_schedule():
    config = load_config("baseline")
    model = add_heads(build_trunk(config.model), list("abcdefghijklmnopqrstuvwxyz!"))
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_785_094
    assert (model.trunk.mel_frames, model.trunk.embedding_steps) == (626, 156)
    factors = [learning_rate_factor(epoch, config.finetune.full) for epoch in (0, 25, 50, 100, 200, 300)]
    assert factors == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1, math.sqrt(0.5), 0])
    with pytest.raises(InputError, match="a CRNN is not pretrained"):
        load_config("baseline", ["pretrain.iterations=1"])


def test_our_gru_and_its_gradients_equal_torchs():
    gru, frames = BidirectionalGru(5, 4, layers=3), torch.randn(2, 9, 5, requires_grad=True)
    outputs, inputs = (gru(frames), gru.rnn(frames)[0]), [frames, *gru.parameters()]
    torch.testing.assert_close(*([output, *torch.autograd.grad(output.exp().sum(), inputs)] for output in outputs))


def test_a_crnn_that_is_given_a_cnn_fills_it_in_from_the_baseline():
    cnn = load_config("bigru", ["model.cnn.name=ffd"]).model.cnn
    assert cnn == load_config("baseline").model.cnn.model_copy(update={"name": "ffd"})


def test_a_network_with_embeddings_and_no_cnn_reads_no_audio():
    model = add_heads(build_trunk(quick_crnn("bigru").model, 2), ["a", "b", "c"]).eval()
    batch = random_batch(model.trunk.grid)
    stored = batch._replace(audio=batch.audio[:, :0], embeddings=model.trunk.embed(batch.audio))
    assert model.trunk.prepare(stored).mel is None
    assert torch.equal(model.detect_batch(stored).logits, model.detect(batch.audio, batch.valid).logits)


def test_one_short_stretch_of_each_clip_is_dropped():
    dropped = DropStretch(16)(torch.ones(300, 156, 2))[..., 0] == 0
    assert set(dropped.sum(1).tolist()) == set(range(16))
    assert (dropped.int().diff().abs().sum(1) <= 2).all()


def test_mat_sed_regresses_the_frozen_backbones_masked_frames(monkeypatch):
    trunk = tiny_model("model.cnn=null").trunk
    settings = quick_config("pretrain={target: frames, augment: {shift: 0, mixup: 0, filter_db: 0, warp: 0}}").pretrain
    phase, batch = MaskedReconstruction(trunk, settings, None, BatchPlan([(range(6), 6)], 0)), random_batch(trunk.grid)
    monkeypatch.setattr(phase.mask, "draw", lambda valid: valid & (torch.arange(50) < 20))
    torch.nn.init.zeros_(phase.predictor[0].weight)
    targets = torch.nn.functional.layer_norm(trunk.backbone(trunk.mel(batch.audio)), [64])[:, :20]
    loss = phase.losses(phase.draw_step(batch))["loss"]
    torch.testing.assert_close(loss, (targets - phase.predictor[0].bias).square().mean())
    assert not any(
        parameter.requires_grad for parameter in (*trunk.backbone.parameters(), *trunk.encoder.norm.parameters())
    )


def test_macs_by_hand():
    model = tiny_model("model.cnn=null", "model.backbone.options={layers: 0}", "model.context.blocks=1", seconds=10)
    frames, width = 250, 64
    mel = 1000 * 201 * 40
    linear = frames * (40 * 8 * width + width * width * (1 + 3 + 1 + 2) + width * 3) + 2 * frames * width * width
    attention = frames * width * (frames + 2 * frames + frames)  # keys, distances, values
    assert count_macs(model) == mel + linear + attention
