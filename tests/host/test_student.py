"""The two programs of docs/extending.md, on a stand-in for the stock recipe and on the one in DESED_TASK_DIR."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torchaudio
from conftest import ROOT, tiny_model
from test_stock_recipe import checkout, conf, logged, run_python  # noqa: F401
from test_stock_recipe import pytestmark as needs_a_checkout
from torch import nn

from pmam_plugin import InputError, PmamTrunk, StockStudent
from pmam_plugin.host.patching import RECIPE

BRIEF = "pretrain={epochs: 1, steps_per_epoch: 2, batch_size: 2, prototypes: {count: 4, sample_frames: 300}}"


def program(heading):
    section = (ROOT / "docs" / "extending.md").read_text().partition(f"## {heading}\n")[2]
    code = section.partition("```python\n")[2].partition("```")[0]
    assert 0 < len(code.splitlines()) <= 15
    return code.replace('"pretrain.epochs=30"', f'"{BRIEF}", "runtime={{gpus: 0, precision: fp32}}"')


def stock_mel(audio):
    """What the stock trainer hands to its network."""
    transform = torchaudio.transforms.MelSpectrogram(
        16_000, 2048, hop_length=256, power=1, window_fn=torch.hamming_window, wkwargs={"periodic": False}
    )
    decibels = (20 * transform(audio).clamp_min(1e-5).log10()).clamp(-50, 80)
    decibels = decibels - decibels.amin((1, 2), keepdim=True)
    return decibels / decibels.amax((1, 2), keepdim=True) * 2 - 1


def small_cnn():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d((4, 32)))


def test_both_programs_run_and_the_module_gets_the_same_mel_under_the_stock_trainer(tmp_path, monkeypatch):
    audio, students = torch.randn(3, 160_000) * torch.hann_window(160_000), []
    config = {"data": {"unlabeled_folder": None}, "net": {"nclass": 27}}
    flags = SimpleNamespace(log_dir=None, gpus="0", resume_from_checkpoint=None, fast_dev_run=False)
    recipe = SimpleNamespace(
        prepare_run=lambda: (config, flags, None, False),
        get_encoder=lambda _: None,
        UnlabeledSet=lambda *_: [[clip, torch.zeros(27, 156), [1.0]] for clip in audio],
        CRNN=lambda **_: SimpleNamespace(cnn=small_cnn()),
        single_run=lambda *_: students.append(recipe.CRNN(**config["net"])),
    )
    monkeypatch.setitem(sys.modules, "train_pretrained", recipe)
    monkeypatch.chdir(tmp_path)
    first = {"__name__": "__main__"}
    exec(program("Pretraining any module"), first)
    exec(program("Under the stock trainer"), {"__name__": "__main__"})

    trunk, student = first["trunk"].eval(), students[0].eval()
    torch.testing.assert_close(student.model.trunk.state_dict(), trunk.state_dict(), atol=0, rtol=0)
    mels = []
    for cnn in (trunk.backbone.module, student.model.trunk.backbone.module):
        cnn.register_forward_pre_hook(lambda _, inputs: mels.append(inputs[0]))
    trunk.backbone(trunk.mel(audio[:, : trunk.grid.samples]))
    annotated = (torch.arange(27) < 10).expand(3, -1)
    frames, clip = student(stock_mel(audio), embeddings=torch.ones(3, 768, 496), classes_mask=annotated)
    torch.testing.assert_close(
        mels[1][:, :, :620], mels[0][:, :, :620], atol=1e-4, rtol=0
    )  # the last reach past the cut
    assert frames.shape == (3, 27, 156)
    assert torch.equal(frames.amax(2) > 0, annotated)
    assert torch.equal(clip > 0, annotated)


def test_another_mel_than_the_trunks_is_refused():
    student = StockStudent(PmamTrunk.around(small_cnn(), as_image=True, width=24), 2)
    for shape in ((1, 64, 626), (1, 128, 313)):
        with pytest.raises(InputError, match="128 bands and 10 s"):
            student(torch.zeros(shape))


def test_a_runs_trunk_is_sent_to_the_flag():
    with pytest.raises(InputError, match="--pmam_from"):
        StockStudent(tiny_model().trunk, 2)


@needs_a_checkout
def test_both_programs_run_in_the_real_recipe(checkout, conf, tmp_path):  # noqa: F811
    flags = ["--conf_file", conf, "--log_dir", tmp_path / "exp", "--gpus", "0"]
    run_python(checkout, "-c", program("Pretraining any module"), *flags)
    run_python(checkout, "-c", program("Under the stock trainer"), *flags)
    assert 0 <= logged(tmp_path / "exp/version_0")["test/teacher/psds1/sed_scores_eval"] <= 1
    name = "encoder.backbone.module.cnn.conv3.weight"
    pretrained = torch.load(checkout / RECIPE / "pmam_trunk.pt")[name]
    tuned = torch.load(tmp_path / "exp/version_0/last.ckpt", weights_only=False)["state_dict"]
    moved = tuned[f"sed_student.model.trunk.{name}"] - pretrained
    assert 0 < moved.norm() < pretrained.norm() / 2
