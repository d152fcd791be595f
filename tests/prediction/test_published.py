"""Detectors by name: PretrainedSED's, with random weights in their format, and ours on the Hugging Face Hub."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import scipy.ndimage
import soundfile
import torch
from conftest import BEATS_CONFIG, ROOT, noise
from detecting import spans

from pmam_plugin import Detector, InputError
from pmam_plugin.evaluation.score_files import read_scores
from pmam_plugin.labels.desed import read_strong
from pmam_plugin.labels.events import Event
from pmam_plugin.models.backbones import beats
from pmam_plugin.prediction import published

CLASSES = ("Zebra, far", "Apple", "Moth (small)")

# Runs their inference.py on random weights, and keeps what it decodes.
THEIR_PROGRAM = """
import argparse, sys, torch
from unittest.mock import Mock
for unused in ("m2d.M2D_wrapper", "asit.ASIT_wrapper", "frame_passt.fpasst_wrapper", "frame_mn.Frame_MN_wrapper"):
    sys.modules[f"models.{unused}"] = Mock()  # they need further libraries
import inference
from models import prediction_wrapper
family, folder = sys.argv[1:]
torch.manual_seed(0)
torch.set_grad_enabled(False)
network = inference.PredictionsWrapper({"ATST-F": inference.ATSTWrapper, "BEATs": inference.BEATsWrapper}[family]())
for parameter in network.parameters():
    parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
network.strong_head.bias -= 1
state = {name.replace("model.beats.", "model.model."): value for name, value in network.state_dict().items()}
state = {name: value for name, value in state.items() if "mel_transform" not in name}
torch.save(state, f"{folder}/{family}_strong_1.pt")
prediction_wrapper.RESOURCES_FOLDER = folder
decode = inference.batched_decode_preds
def keep(*arguments, **options):
    raw, filtered, events = decode(*arguments, **options)
    raw["a"].query("onset < offset").to_csv(f"{folder}/scores.tsv", sep="\\t", index=False)
    for threshold, table in events.items():
        table.query("onset < offset").to_csv(f"{folder}/{threshold}.tsv", sep="\\t", index=False)
    return raw, filtered, {}
inference.batched_decode_preds = keep
options = {"median_window": 9, "detection_thresholds": (0.1, 0.2, 0.5), "cuda": False}
inference.sound_event_detection(argparse.Namespace(model_name=family, audio_file=f"{folder}/a.wav", **options))
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The folder that their files are downloaded from."""
    folder = tmp_path / "release"
    folder.mkdir()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("pmam_plugin.models.convert.pretrained_sed.RELEASE", folder.as_uri())
    monkeypatch.setattr(published, "CLASSES_URL", (folder / "audioset_classes.py").as_uri())
    return folder


@pytest.fixture
def state(release, beats_file, monkeypatch):
    """A narrow BEATs_strong_1 of three classes."""
    listing = f"classes = {list(CLASSES)}\nraise SystemExit('this file was run')\n".encode()
    (release / "audioset_classes.py").write_bytes(listing)
    monkeypatch.setattr(published, "CLASSES_SHA256", hashlib.sha256(listing).hexdigest())
    monkeypatch.setattr(beats, "PRETRAINED_SED_CFG", BEATS_CONFIG)
    torch.manual_seed(0)
    state = {f"model.model.{name}": value for name, value in torch.load(beats_file)["model"].items()}
    state |= {"strong_head.weight": torch.randn(3, 32) / 4, "strong_head.bias": torch.full([3], -1.4)}
    torch.save(state, release / "BEATs_strong_1.pt")
    return state


def varied_sound(path, seconds):
    loudness = 10 ** np.sin(np.arange(round(seconds * 16_000)) / 3000)
    soundfile.write(path, noise(seconds) * loudness / 10, 16_000, "FLOAT")
    return soundfile.read(path, dtype="float32")[0]


@torch.no_grad()
def test_predict_takes_a_published_name_and_works_in_padded_chunks(state, beats_file, tmp_path, pmam):
    audio = torch.from_numpy(varied_sound(tmp_path / "a.wav", 23))
    chunks = torch.nn.functional.pad(audio, (0, 7 * 16_000)).view(3, -1)
    patches = beats.Beats.pretrained(str(beats_file)).eval().embed(chunks)
    frames = torch.nn.functional.adaptive_avg_pool1d(patches.mT, 250).mT.flatten(0, 1)[:575]
    expected = (frames @ state["strong_head.weight"].T + state["strong_head.bias"]).sigmoid().numpy()

    pmam("predict", "BEATs_strong_1", tmp_path / "a.wav", "--out", tmp_path / "found", "--precision", "fp32")
    scores = read_scores(tmp_path / "found/scores/a.tsv")
    assert scores.classes == CLASSES
    np.testing.assert_allclose(scores.values, expected, atol=1e-5)
    scores.values[:] = scipy.ndimage.median_filter(expected, (9, 1))
    events = read_strong(tmp_path / "found/events.tsv")["a.wav"]
    assert len(events) > 5
    assert spans(events) == spans(scores.events(0.2))


@pytest.mark.parametrize("source", ["BEATs_strong_1", "release/BEATs_strong_1.pt"])
def test_a_converted_model_gives_the_same_events_and_downloads_nothing(source, state, release, pmam, monkeypatch):
    monkeypatch.chdir(release.parent)
    audio = varied_sound("a.wav", 12)
    expected = Detector.load("BEATs_strong_1", "cpu", "fp32").events(audio, 16_000)
    pmam("convert", source, "model")
    shutil.rmtree(release)
    shutil.rmtree("torch")
    assert Detector.load("model", "cpu", "fp32").events(audio, 16_000) == expected != []


@pytest.mark.parametrize(
    ("name", "cause"),
    [("frame_mn06_strong_1", "do not have its architecture"), ("BEATs_weak", "not trained to detect")],
)
def test_their_other_checkpoints_are_refused_by_name(name, cause, release):
    with pytest.raises(InputError, match=f"{name}: .*{cause}.* take ATST-F_strong_1 or BEATs_strong_1"):
        Detector.load(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_model.rnn.bias": torch.ones(1)}, "with a linear classifier"),
        ({"strong_head.bias": torch.ones(10)}, "no classifier of AudioSet's 3 strong classes"),
    ],
)
def test_a_file_with_another_classifier_is_refused(change, message, state, tmp_path, pmam):
    torch.save(state | change, tmp_path / "mine.pt")
    assert message in pmam("convert", tmp_path / "mine.pt", tmp_path / "model", status=1)


def test_a_changed_list_of_classes_is_refused(state, release):
    (release / "audioset_classes.py").write_text(f"classes = {sorted(CLASSES)}")
    with pytest.raises(InputError, match=r"Cannot download audioset_classes\.py \(it arrived cut off or damaged"):
        Detector.load("BEATs_strong_1")


@pytest.mark.skipif("PRETRAINED_SED" not in os.environ, reason="PRETRAINED_SED names no checkout of that project")
@pytest.mark.parametrize("family", ["ATST-F", "BEATs"])
def test_scores_and_events_equal_those_of_their_inference_script(family, release):
    checkout = Path(os.environ["PRETRAINED_SED"])
    shutil.copy(checkout / "data_util/audioset_classes.py", release)
    varied_sound(release / "a.wav", 13.5)
    subprocess.run([sys.executable, "-B", "-c", THEIR_PROGRAM, family, release], cwd=checkout, check=True)
    detector = Detector.load(f"{family}_strong_1", "cpu", "fp32")
    for weights in release.parent.rglob("*.pt"):
        weights.unlink()
    ours, theirs = detector.scores(release / "a.wav"), read_scores(release / "scores.tsv")
    assert len(ours.classes) == 447
    assert ours.classes == theirs.classes
    np.testing.assert_allclose(ours.boundaries, theirs.boundaries, atol=1e-6)
    np.testing.assert_allclose(ours.values, theirs.values, atol=1e-5)

    def until_the_last_frames(events):
        """There, their median runs on over the padding."""
        return spans(
            Event(event.onset, min(event.offset, 13.32), event.label) for event in events if event.onset < 13.3
        )

    for threshold in (0.1, 0.2, 0.5):
        expected = until_the_last_frames(read_strong(release / f"{threshold}.tsv")["a.wav"])
        assert until_the_last_frames(detector.postprocess(ours).events(threshold)) == expected != []


def test_a_model_on_the_hub_is_loaded_from_its_cache(tmp_path, monkeypatch, pmam):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    stored, cached = ROOT / "tests/stored/format-2/pmam", tmp_path / "models--someone--birds"
    shutil.copytree(stored, cached / "snapshots" / ("a" * 40))
    (cached / "snapshots" / ("b" * 40)).mkdir()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    (cached / "refs/other").write_text("b" * 40)
    assert Detector.load("hf://someone/birds").network_fingerprint() == Detector.load(stored).network_fingerprint()
    varied_sound(tmp_path / "a.wav", 1)
    pmam("predict", "hf://someone/birds", tmp_path / "a.wav", "--out", tmp_path / "found")
    assert (tmp_path / "found/scores/a.tsv").exists()
    with pytest.raises(InputError, match=r"hf://someone/birds: has no detector\.json"):
        Detector.load("hf://someone/birds@other")
    with pytest.raises(InputError, match="hf://someone/bats: cannot load this model"):
        Detector.load("hf://someone/bats")
