import pytest
import torch
from safetensors.torch import load_file
from tones import timm_folder

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.efficientnet import BandMel, EfficientNet, as_picture, band_edges
from pmam_plugin.models.front_ends import Band


def test_its_stages_are_timms(tmp_path):
    import timm

    backbone = EfficientNet.pretrained(str(timm_folder(tmp_path)), bands=40).eval()
    theirs = timm.create_model("efficientnet_b0").eval()
    theirs.load_state_dict(load_file(tmp_path / "model.safetensors"))
    seen = []
    for network in (backbone.net, theirs):
        network.blocks[4].register_forward_hook(lambda _module, _inputs, maps: seen.append(maps))
    mel = torch.randn(2, 50, 40)
    assert backbone(mel).shape == (2, 50, 128)
    theirs(as_picture(mel))
    torch.testing.assert_close(*(maps / maps.std() for maps in seen), atol=1e-3, rtol=1e-3)


def test_weights_that_cannot_be_had_are_an_error(tmp_path):
    with pytest.raises(InputError, match="cannot load this timm model"):
        EfficientNet.pretrained(str(tmp_path))


def test_the_picture_ignores_gain_and_padding():
    front_end = BandMel(16_000, 160, 256, 32, Band(100, 8000))
    audio = torch.randn(1, 16_000) * torch.linspace(1, 2, 16_000)
    picture = as_picture(front_end(audio))
    torch.testing.assert_close(as_picture(front_end(audio * 1e-4)), picture, atol=1e-3, rtol=0)
    padded = as_picture(front_end(torch.nn.functional.pad(audio, (0, 48_000))))
    assert (padded[..., :98] - picture[..., :98]).abs().mean() < 0.02
    assert as_picture(front_end(torch.zeros(1, 16_000))).isfinite().all()


def test_every_band_hears_something_however_narrow():
    assert BandMel(400, 64, 64, 96, Band(8, 200)).filters.amax(0).min() > 0.4
    with pytest.raises(InputError, match="does not fit a sample rate of 8000"):
        BandMel(8000, 80, 128, 96, Band(0, 6000))


def test_the_focus_gets_more_bands_and_the_rest_is_still_heard():
    even, focused = (band_edges(96, Band(10, 16_000), focus) for focus in (Band(10, 16_000), Band(2000, 8000)))
    assert ((focused > 2000) & (focused < 8000)).sum() > 1.6 * ((even > 2000) & (even < 8000)).sum()
    torch.testing.assert_close(focused[[0, -1]], torch.tensor([10.0, 16_000]))
    assert (focused.diff() > 0).all()
