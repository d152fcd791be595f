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
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS, KMeans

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


def run_the_manuals_program(heading):
    section, names = (ROOT / "docs" / "extending.md").read_text().partition(f"## {heading}")[2], {}
    exec(section.partition("```python")[2].partition("```")[0], names)
    return names


def test_the_manuals_parts_work_alone():
    names = run_the_manuals_program("The parts alone")
    assert (names["pseudo"].shape, names["context"].shape) == ((50, 4), (3, 50, 48))


def test_the_manuals_training_loop_learns():
    names = run_the_manuals_program("A training loop of your own")
    assert names["pretraining_losses"][-1] < names["pretraining_losses"][0] / 2
    assert (names["scores"].values[:, 0] > 0.5).tolist() == names["labels"][0].bool().tolist()


def test_a_prototype_model_whose_means_are_a_property_pretrains(data_file, tmp_path, monkeypatch):
    class Wrapped(torch.nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.inner = KMeans(*sizes)
            self.fit, self.posterior = self.inner.fit, self.inner.posterior

        @property
        def means(self):
            return self.inner.means

    monkeypatch.setitem(PROTOTYPE_MODELS, "wrapped", Wrapped)
    config = quick_config("pretrain={iterations: 1, prototypes: {name: wrapped}}")
    results = pipeline.run(config, data_file, tmp_path, pretrain_only=True)
    assert results["stages"][-1].startswith("pretrain-1")
