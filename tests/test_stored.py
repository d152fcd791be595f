import json

import numpy as np
import pytest
from conftest import ROOT, noise

from pmam_plugin import Detector
from pmam_plugin.models.storage import MODEL_FORMAT
from pmam_plugin.prediction.detector import DETECTOR_FORMAT

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("version", range(1, max(MODEL_FORMAT, DETECTOR_FORMAT) + 1))
@pytest.mark.parametrize("name", ["pmam", "crnn"])
def test_stored_models_of_every_format_give_the_scores_that_they_gave(version, name):
    folder = STORED / f"format-{version}" / name
    detector = Detector.load(folder, "cpu", "fp32")
    audio = noise(3) * np.sin(np.linspace(0, 9, 48_000, dtype=np.float32)) ** 4
    np.testing.assert_allclose(detector.scores(audio, 16_000).values, np.load(folder / "scores.npy"), atol=1e-4)
    assert list(detector.postprocessing) == list(json.loads((folder / "detector.json").read_text())["postprocessing"])
