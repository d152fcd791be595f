import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import yaml
from conftest import ROOT, noise
from safetensors.torch import load_file

from pmam_plugin import Detector, pipeline
from pmam_plugin.config import load_config
from pmam_plugin.config.migration import fingerprinted
from pmam_plugin.errors import InputError
from pmam_plugin.models.storage import MODEL_FORMAT, build_model, save_weights
from pmam_plugin.prediction.detector import DETECTOR_FORMAT
from pmam_plugin.training.phase import Phase

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "pmam"), (1, "crnn"), (2, "pmam"), (2, "crnn"), (max(MODEL_FORMAT, DETECTOR_FORMAT), "product")],
)
def test_stored_models_of_every_format_give_the_scores_that_they_gave(version, name):
    folder = STORED / f"format-{version}" / name
    detector = Detector.load(folder, "cpu", "fp32")
    audio = noise(3) * np.sin(np.linspace(0, 9, 48_000, dtype=np.float32)) ** 4
    np.testing.assert_allclose(detector.scores(audio, 16_000).values, np.load(folder / "scores.npy"), atol=1e-4)
    assert list(detector.postprocessing) == list(json.loads((folder / "detector.json").read_text())["postprocessing"])


def fill_with_waves(model):
    """Weights that need no file, as `small`'s would take megabytes."""
    for name, values in model.state_dict().items():
        steps = torch.arange(values.numel(), dtype=torch.float64).view(values.shape)
        wave = (steps * (steps % 7 + len(name))).sin()
        if values.ndim > 1:
            values.copy_(wave * 1.5 / values[0].numel() ** 0.5)
        elif values.ndim:
            values.copy_(wave / 4 + (not name.endswith(("bias", "mean"))))


def test_a_stored_small_gives_the_scores_that_it_gave(tmp_path):
    folder = shutil.copytree(STORED / "format-2/small", tmp_path / "model")
    model = build_model(json.loads((folder / "model.json").read_text()))
    fill_with_waves(model)
    save_weights(model, folder / "model.safetensors")
    audio = noise(3) * np.sin(np.linspace(0, 9, 48_000, dtype=np.float32)) ** 4
    scores = Detector.load(folder, "cpu", "fp32").scores(audio, 16_000).values
    np.testing.assert_allclose(scores, np.load(folder / "scores.npy"), atol=1e-4)


def test_an_unfinished_run_of_format_1_continues_to_the_weights_that_its_own_release_gave(tmp_path, monkeypatch):
    """It was stopped in the second of fine-tuning's two epochs, which have two steps each."""
    stored = shutil.copytree(STORED / "format-1/unfinished_run", tmp_path / "stored")
    before = {path.name.removesuffix(".partial") for path in (stored / "run/stages").iterdir()}
    step, steps = Phase.training_step, []

    def noted_step(phase, batch):
        steps.append(phase.global_step)
        return step(phase, batch)

    monkeypatch.setattr(Phase, "training_step", noted_step)
    results = pipeline.run(load_config(stored / "run/config.yaml"), stored / "corpus/data.yaml", stored / "run")
    assert set(results["stages"]) >= before
    assert steps == [2, 3]
    weights = load_file(stored / "run/model/model.safetensors")
    torch.testing.assert_close(weights, load_file(stored / "finished.safetensors"), atol=2e-3, rtol=0)


def test_later_settings_leave_the_fingerprints_of_format_1_alone():
    path = STORED / "format-1/unfinished_run/run/config.yaml"
    ours, stored = json.loads(json.dumps(fingerprinted(load_config(path)))), yaml.safe_load(path.read_text())
    for group in ("seed", "model", "mixtures", "pretrain", "finetune", "decode"):
        assert ours[group] == stored[group]


def test_settings_of_a_later_format_are_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("format: 99\nseed: 1")
    with pytest.raises(InputError, match="format 99 needs a newer pmam_plugin"):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(("name", "seconds"), [("format-2/pmam", 3), ("format-3/product", 0.3)])
def test_only_a_model_of_format_3_on_undoes_time_expansion(tmp_path, name, seconds):
    path = tmp_path / "bat.wav"
    soundfile.write(path, noise(3), 16_000)
    guano = b"GUANO|Version: 1.0\nTE: 10\n"
    content = path.read_bytes() + b"guan" + len(guano).to_bytes(4, "little") + guano
    path.write_bytes(content[:4] + (len(content) - 8).to_bytes(4, "little") + content[8:])
    assert Detector.load(STORED / name, "cpu").scores(path).end == pytest.approx(seconds)
