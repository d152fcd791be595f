import os
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import QUICK, ROOT, quick_config

from pmam_plugin import pipeline
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.storage import load_trunk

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
        "import sys; from pmam_plugin.prediction import Detector; print(Detector.load(sys.argv[1]).members[0].model)"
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


def test_the_manuals_parts_work_alone():
    example, names = (ROOT / "docs" / "extending.md").read_text().split("```python")[-1].partition("```")[0], {}
    exec(example, names)
    assert (names["pseudo"].shape, names["context"].shape) == ((50, 4), (3, 50, 48))
