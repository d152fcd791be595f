import json
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
from conftest import ROOT, noise, quick_config, quick_crnn, tiny_model
from detecting import busy_detector, joined_test_clips

from pmam_plugin import Detector, InputError
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.prediction import Scorer
from pmam_plugin.prediction.onnx_export import export_onnx


def assert_same_scores(detector, path, lengths):
    recording = onnxruntime.InferenceSession(path)
    for samples in lengths:
        audio = noise(samples / 16_000) * np.sin(np.arange(samples, dtype=np.float32) / 3000) ** 2
        (scores,) = recording.run(None, {"audio": audio})
        np.testing.assert_allclose(scores, detector.scores(audio, 16_000).values, atol=1e-3)


def test_an_export_gives_our_scores_and_the_docs_program_our_events(detector, data_file, tmp_path, pmam):
    recording = joined_test_clips(data_file)[: 640 * 300]
    busy = busy_detector(detector, recording)
    busy.save(tmp_path / "model")
    command = ["export", tmp_path / "model", tmp_path / "model.onnx"]
    assert "differ from ours by at most" in pmam(*command)
    assert "is there already" in pmam(*command, status=1)
    assert_same_scores(busy, tmp_path / "model.onnx", [1, 640, 31_999, 32_000, 32_001, 48_000, 100_003])
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()

    soundfile.write(tmp_path / "dawn.flac", recording, 16_000)
    program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/prediction.md").read_text(), re.DOTALL)[-1]
    assert len(program.splitlines()) <= 20
    without_torch = f"import sys; sys.modules['torch'] = sys.modules['pmam_plugin'] = None\n{program}"
    printed = subprocess.check_output([sys.executable, "-c", without_torch], cwd=tmp_path, text=True).splitlines()
    ours = {f"{e.onset:.3f}\t{e.offset:.3f}\t{e.label}" for e in busy.events(tmp_path / "dawn.flac", method="median")}
    assert len(ours) > 10
    assert len(ours ^ set(printed)) <= len(ours) // 5  # these thresholds lie amid the scores, where rounding tells


def test_an_ensemble_of_crnns_exports_with_its_own_overlap_and_order_of_classes(tmp_path):
    members = [
        Scorer(add_heads(build_trunk(quick_crnn(preset).model, 2), classes).eval(), DecodeSettings(overlap=0.1), "fp32")
        for preset, classes in (("crnn", "abc"), ("ffd_crnn", "cab"))
    ]
    export_onnx(Detector(members), str(tmp_path / "model.onnx"))
    assert_same_scores(Detector(members), tmp_path / "model.onnx", [20_000, 90_000])
    about = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert (json.loads(about["classes"]), json.loads(about["sample_rate"])) == (["a", "b", "c"], 16_000)


def test_members_with_different_frames_are_refused(tmp_path):
    members = [Scorer(tiny_model(seconds=seconds), precision="fp32") for seconds in (1, 2)]
    with pytest.raises(InputError, match="Export each by itself"):
        export_onnx(Detector(members), tmp_path / "model.onnx")


def test_a_front_end_that_keeps_every_frame_of_its_spectrum_exports(tmp_path):
    backbone = BACKBONES["ast"](layers=1, width=16, heads=2, mlp=16)
    model = add_heads(build_trunk(quick_config("model={cnn: null, tagging_branch: false}").model, 2, backbone), "ab")
    assert export_onnx(Detector([Scorer(model.eval(), precision="fp32")]), tmp_path / "model.onnx") < 1e-4
