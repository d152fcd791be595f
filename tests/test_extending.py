import os
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import QUICK, ROOT, quick_config

from pmam_plugin import pipeline
from pmam_plugin.config.model import ContextSettings, PmamSettings
from pmam_plugin.config.settings import MaskSettings, PrototypeSettings
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.context import CONTEXT_NETWORKS
from pmam_plugin.models.encoder import Encoder
from pmam_plugin.models.masking import BlockMask
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.prototypes.clustering import Prototypes

TOY = ROOT / "tests" / "toy_plugin"


@pytest.fixture(scope="module")
def installed_toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", shutil.copytree(TOY, folder / "source")], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        yield folder / "site"
    for name in ("toy", "mine"):
        BACKBONES.pop(name, None)


def test_a_backbone_from_an_entry_point_trains_and_reloads_in_another_process(installed_toy, data_file, tmp_path):
    pipeline.run(quick_config("model.backbone.name=toy", "pretrain.iterations=1"), data_file, tmp_path)
    program = (
        "import sys; from pmam_plugin.inference import Detector; print(Detector.load(sys.argv[1]).members[0].model)"
    )
    environment = os.environ | {"PYTHONPATH": str(installed_toy)}
    assert "Toy(" in subprocess.check_output([sys.executable, "-c", program, tmp_path], env=environment, text=True)


def test_someones_own_encoder_is_pretrained(installed_toy, data_file, tmp_path):
    from toy_pretraining import pretrain_mine

    trunk = pretrain_mine(data_file, tmp_path, *QUICK)
    initial = load_trunk(next((tmp_path / "stages").glob("initial-*")) / "trunk")
    assert not torch.equal(trunk.backbone.encoder.weight_hh_l0, initial.backbone.encoder.weight_hh_l0)
    assert not (tmp_path / "model").exists()


def test_the_manual_shows_the_code_that_is_tested():
    manual = (ROOT / "docs" / "extending.md").read_text()
    assert all(path.read_text() in manual for path in TOY.glob("*.py"))


def test_the_parts_work_alone():
    encoder = Encoder(BACKBONES["tiny"](), PmamSettings(cnn=None, width=48, frame_length=0.04), clip_seconds=2)
    frames = encoder(encoder.backbone.front_end(torch.randn(3, 32_000)))
    prototypes = Prototypes(PrototypeSettings(count=4), width=48)
    prototypes.fit(frames.detach().flatten(0, 1))
    mask, valid = BlockMask(48, encoder.grid, MaskSettings()), torch.ones(3, 50, dtype=torch.bool)
    context = CONTEXT_NETWORKS["transformer_xl"](48, ContextSettings())(mask(frames, mask.draw(valid), valid), valid)
    assert prototypes.posterior(context[0]).shape == (50, 4)
