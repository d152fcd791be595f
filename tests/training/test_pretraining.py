import copy

import numpy as np
import pytest
import torch
from conftest import GRID
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import pmam_plugin
from pmam_plugin import InputError, PmamTrunk, pretrain
from pmam_plugin.data.waveforms import WaveformClips
from pmam_plugin.models.front_ends import WhisperMel
from pmam_plugin.models.storage import save_model
from pmam_plugin.training import pretraining

BRIEF = ["pretrain={epochs: 1, batch_size: 4, prototypes: {count: 4, pca: 4}}", "runtime={gpus: 0, precision: fp32}"]
NARROW = {"clip_seconds": 2, "width": 24, "context": {"blocks": 1}}


def beeps(count=8):
    """Two seconds each, with a beep in another place in each."""
    onsets, time = torch.randint(20_000, (count, 1)), torch.arange(32_000)
    return 0.01 * torch.randn(count, 32_000) + ((time >= onsets) & (time < onsets + 12_000)) * time.sin()


def test_every_export_can_be_imported_and_the_papers_parts_cite_it():
    exports = {name: getattr(pmam_plugin, name) for name in pmam_plugin.__all__}
    for name in ("Encoder", "MaskedContextNetwork", "Prototypes", "MaskedPrediction", "MeanTeacher"):
        assert "section II" in exports[name].__doc__


def test_waveforms_of_any_length_become_clips_that_stay_as_they_were_first_read(tmp_path):
    short, long = torch.randn(1000), np.random.default_rng(0).normal(size=80_000)
    clips = WaveformClips([(short[None], "label"), long], 16_000, GRID, tmp_path / "audio")
    expected = torch.cat([short, torch.zeros(31_000), torch.from_numpy(long).float(), torch.zeros(16_000)])
    long[:] = 0
    batch = clips[range(len(clips))]
    assert torch.equal(batch.audio.flatten(), expected)
    assert batch.valid.sum(1).tolist() == [2, 50, 50, 25]


def test_waveforms_are_resampled_to_the_front_ends_rate(tmp_path):
    tone = torch.sin(2 * torch.pi * 1000 * torch.arange(88_200) / 44_100)
    clips = WaveformClips([tone], 44_100, GRID, tmp_path / "audio")
    assert (len(clips), torch.fft.rfft(clips[[0]].audio).abs().argmax()) == (1, 2000)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (torch.zeros(2, 100), r"shape \[2, 100\]"),
        (torch.zeros(100, 1), r"shape \[100, 1\]"),
        (torch.zeros(0), r"shape \[0\]"),
        (torch.tensor(1.0), r"shape \[\]"),
        (torch.zeros(100, dtype=torch.int16), "floating-point"),
        (torch.full((100,), torch.nan), "finite"),
        ({"audio": torch.zeros(100)}, "holds a dict"),
        (("a.wav", torch.zeros(100)), "holds a str"),
    ],
)
def test_an_item_that_is_no_waveform_is_named(tmp_path, item, message):
    with pytest.raises(InputError, match=f"Item 1 .*{message}"):
        WaveformClips([torch.zeros(100), item], 16_000, GRID, tmp_path / "audio")


class TimeLast(nn.Module):
    def forward(self, mel):
        return mel.mT


@pytest.mark.parametrize(
    ("module", "as_image", "message"),
    [
        (nn.Linear(64, 8), False, "fails on a mel of 128 bands"),
        (nn.GRU(128, 8), False, "gives a tuple"),
        (nn.Flatten(), False, r"gives \[2, 16000\]"),
        (nn.Conv2d(1, 4, 3), False, "as_image=True"),
        (nn.Flatten(2), True, "gives"),
        (TimeLast(), False, "width changes with the length"),
    ],
)
def test_a_module_of_the_wrong_shape_is_refused(module, as_image, message):
    with pytest.raises(InputError, match=message):
        PmamTrunk.around(module, as_image=as_image, **NARROW)


@pytest.mark.parametrize(
    "override",
    ["finetune.ema=0.9", "pretrain.target=frames", "runtime.gpus=2", "pretrain.epoch=1", "pretrain.objective=x"],
)
def test_a_setting_that_would_be_ignored_is_refused_before_any_audio_is_read(override):
    with pytest.raises(InputError):
        pretrain(PmamTrunk.around(nn.Linear(128, 8), **NARROW), None, 16_000, override)


def test_a_trunk_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(InputError, match="state_dict"):
        save_model(PmamTrunk.around(nn.Linear(128, 8), **NARROW), tmp_path)


def test_the_module_learns_in_place_the_same_for_one_seed_and_logs_each_round(tmp_path, caplog):
    caplog.set_level("INFO", "pmam_plugin")
    module, waveforms = nn.Linear(64, 8), beeps()
    trunk = PmamTrunk.around(module, front_end=WhisperMel(64), feature_norm="position", **NARROW)
    again, before, logger = copy.deepcopy(trunk), module.weight.detach().clone(), CSVLogger(tmp_path)
    pretrain(trunk, waveforms, 16_000, *BRIEF, logger=logger)
    pretrain(again, waveforms, 16_000, *BRIEF)
    assert not torch.equal(module.weight, before)
    assert trunk.encoder.norm.mean.any()
    torch.testing.assert_close(trunk.state_dict(), again.state_dict(), atol=0, rtol=0)
    (figures,) = tmp_path.rglob("metrics.csv")
    assert all(f"pretrain-{number}/train/loss" in figures.read_text() for number in (1, 2))
    assert "Device: CPU. Precision: fp32." in caplog.text


def test_a_new_cnns_first_clustered_frames_follow_the_sound_and_not_the_position(monkeypatch):
    layers = [
        nn.Sequential(nn.Conv2d(4 if n else 1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.AvgPool2d((1, 2)))
        for n in range(7)
    ]
    monkeypatch.setattr(pretraining, "fit", lambda *_, **__: None)
    trunk = PmamTrunk.around(nn.Sequential(*layers), as_image=True, **NARROW)
    pretrain(trunk, beeps(), 16_000, *BRIEF, "pretrain.iterations=1")
    frames = trunk.encoder.averaged_frames(trunk.eval().backbone(trunk.mel(beeps()[:, : trunk.grid.samples])))
    assert frames.mean(0).var(0).sum() < 0.7 * frames.var((0, 1)).sum()


def test_a_trained_batch_norm_beside_a_new_one_keeps_its_statistics(monkeypatch):
    monkeypatch.setattr(pretraining, "fit", lambda *_, **__: None)
    trained, new = nn.BatchNorm2d(1), nn.BatchNorm2d(1)
    trained(torch.randn(2, 1, 4, 4) + 1)
    before = copy.deepcopy(trained.state_dict())
    trunk = PmamTrunk.around(nn.Sequential(trained, new, nn.AvgPool2d((1, 16))), as_image=True, **NARROW)
    pretrain(trunk, beeps(), 16_000, *BRIEF, "pretrain.iterations=1")
    torch.testing.assert_close(trained.state_dict(), before, atol=0, rtol=0)
    assert new.num_batches_tracked
