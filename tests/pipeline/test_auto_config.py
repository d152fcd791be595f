"""What the data decides, and that `small` learns with it at any scale."""

import json
import logging

import numpy as np
import pytest
import soundfile
import torch
from conftest import edited_data, quick_config
from scipy.signal import resample_poly
from tones import quick_small, timm_folder, tone_corpus

from pmam_plugin import Detector, pipeline
from pmam_plugin.config import load_config
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.summary import describe
from pmam_plugin.evaluation.selection import DESED_CLASSES
from pmam_plugin.models.front_ends import WhisperMel
from pmam_plugin.pipeline.auto_config.derive import derive_settings, warn_of_classes_out_of_band

BATS = ({"low": 45_000, "high": 55_000}, 0.008, 256_000)
RUMBLES = ({"low": 20, "high": 33}, 3.0, 2000)
BEEPS = ({"low": 1000, "high": 3000}, 0.1, 16_000)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    return timm_folder(tmp_path_factory.mktemp("efficientnet"))


def derived(data_file, *overrides, preset="small"):
    return derive_settings(load_config(preset, overrides), load_corpus(data_file))


@pytest.mark.parametrize("sounds", [BATS, RUMBLES, BEEPS], ids=["bats", "rumbles", "beeps"])
def test_the_band_and_the_frames_fit_the_sounds(tmp_path, sounds):
    pitches, event_seconds, _ = sounds
    config, corpus, choices, _ = derived(tone_corpus(tmp_path, *sounds))
    options = config.model.backbone.options
    assert pitches["low"] / 4 < options["lowest"] < pitches["low"] / 1.1
    assert pitches["high"] * 1.1 < options["highest"] <= options["sample_rate"] / 2 <= max(pitches["high"] * 3, 200)
    assert event_seconds / 30 < config.model.frame_length <= event_seconds / 3
    assert 2 * event_seconds < corpus.clip_seconds < 60 * event_seconds
    medians = [candidate["length"] for candidate in config.postprocess["median"].candidates["low"]]
    assert min(medians) == 0 and 0 < max(medians) < event_seconds
    assert f"model.frame_length={config.model.frame_length:g}: the short events last" in "\n".join(map(str, choices))


@pytest.mark.parametrize("sounds", [BATS, RUMBLES], ids=["bats", "rumbles"])
def test_small_learns_bats_and_rumbles_in_their_own_seconds(tmp_path, weights, sounds):
    data_file = tone_corpus(tmp_path / "data", *sounds)
    config = quick_small(weights, "pretrain.iterations=0", "finetune.full.steps_per_epoch=80")
    results = pipeline.run(config, data_file, tmp_path / "run")
    assert results["test"]["median"]["event_map"] > 0.9

    truth = load_corpus(data_file).splits["test"].recordings[0]
    found = Detector.load(tmp_path / "run").events(truth.path, method="median")
    assert [event.label for event in found] == [event.label for event in truth.events]
    assert np.allclose([event[:2] for event in found], [event[:2] for event in truth.events], atol=sounds[1] / 2)
    for name, band in Detector.load(tmp_path / "run").bands.items():
        assert band.centre == pytest.approx(sounds[0][name], rel=0.12)
    assert Detector.load(tmp_path / "run").unmeasurable(sum(sounds[0].values())) == ["high"]
    stored = json.loads((tmp_path / "run/model/choices.json").read_text())
    assert "model.backbone.options.highest" in {choice["setting"] for choice in stored}


def test_every_stage_of_small_runs_and_its_trunk_starts_another_run(tmp_path, weights, data_file):
    results = pipeline.run(quick_small(weights), data_file, tmp_path / "run")
    trained = ["pretrain-1", "labeller-full", "pseudo-strong", "finetune-full", "pseudo-strong-2", "finetune-2-full"]
    assert list(results["timings"])[2:8] == trained
    last = json.loads((tmp_path / "run/stages" / results["stages"][7] / "stage.json").read_text())["inputs"]
    assert (last["start"], last["pseudo_labels"]) == tuple(results["stages"][5:7])

    beeps = tone_corpus(tmp_path / "beeps", *BEEPS)
    pipeline.run(quick_small(weights, f"start_from={tmp_path / 'run'}"), beeps, tmp_path / "next")
    first, second = (Detector.load(tmp_path / name).members[0].grid for name in ("run", "next"))
    assert first == second


def test_small_starts_from_a_trunk_whose_backbone_is_frozen(tmp_path, weights, data_file):
    pipeline.run(quick_config("model.embed_once=true"), data_file, tmp_path / "frozen", pretrain_only=True)
    results = pipeline.run(quick_small(weights, f"start_from={tmp_path / 'frozen'}"), data_file, tmp_path / "run")
    assert not results["config"]["crops"]
    assert {"mixture-embeddings", "finetune-full"} <= results["timings"].keys()


def test_pitch_changes_less_where_it_tells_classes_apart(tmp_path):
    steady = derived(tone_corpus(tmp_path / "steady", *BEEPS))
    varied = derived(tone_corpus(tmp_path / "varied", *BEEPS, pitch_spread=1.6))
    assert steady.config.mixtures.speed < 1.05 < 1.1 < varied.config.mixtures.speed


def test_a_setting_given_by_hand_wins_and_the_rest_follows_it(tmp_path):
    data_file = tone_corpus(tmp_path / "data", *BEEPS)
    by_hand = [
        "model.backbone.options.sample_rate=4000",
        "model.frame_length=0.005",
        "mixtures.speed=1",
        "decode.clip_score=minimum",
    ]
    with_length = edited_data(data_file, tmp_path / "long.yaml", audio_max_len=2.56)
    config, corpus, choices, _ = derived(with_length, *by_hand, "postprocess.median.grid={length: [0.3]}")
    options = config.model.backbone.options
    assert (options["sample_rate"], options["highest"], options["hop"]) == (4000, 2000, 20)
    assert (config.model.frame_length, config.mixtures.speed, corpus.clip_seconds) == (0.005, 1, 2.56)
    assert not config.postprocess["median"].candidates and config.postprocess["sebb"].candidates
    assert config.finetune.batch.strong == load_config("small").finetune.batch.strong // 2
    assert not config.selection.try_without_clip_score
    assert "mixtures.speed=1.0: given by hand" in "\n".join(map(str, choices))


def test_held_out_labels_decide_nothing(tmp_path):
    data_file = tone_corpus(tmp_path / "beeps", *BEEPS)
    other = tone_corpus(tmp_path / "other", {"low": 9000, "high": 14_000}, 0.02, 48_000).parent
    changed = edited_data(data_file, tmp_path / "changed.yaml", test_folder=other / "test", test_tsv=other / "test.tsv")
    assert derived(changed).choices == derived(data_file).choices


def test_without_timed_labels_the_whole_band_is_kept(tmp_path):
    data_file = tone_corpus(tmp_path, *BATS, counts={"unlabeled": 2})
    options = derived(data_file).config.model.backbone.options
    assert (options["lowest"], options["highest"], options["sample_rate"]) == (0, 128_000, 256_000)


def test_published_presets_change_only_on_other_data_than_desed(tmp_path):
    desed = tone_corpus(tmp_path / "desed", dict.fromkeys(DESED_CLASSES, 1000), 0.1, 16_000)
    assert derived(desed, preset="pmam").config == load_config("pmam")

    pets = derived(tone_corpus(tmp_path / "pets", {"Dog": 500, "Cat": 900}, 0.1, 16_000), preset="pmam").config
    assert not pets.postprocess["median"].fixed
    assert pets.postprocess["median"].candidates["Dog"][0]["length"] < 0.1
    assert pets.model == load_config("pmam").model


def test_a_fixed_band_names_the_classes_outside_it(tmp_path, caplog):
    data_file = tone_corpus(tmp_path / "data", {"wren": 4000, "bat": 45_000}, 0.1, 192_000)
    spectra = derive_settings(quick_config(), load_corpus(data_file)).spectra
    with caplog.at_level(logging.WARNING):
        warn_of_classes_out_of_band(spectra, WhisperMel().band)
    assert "8,000 Hz" in caplog.text and "bat (4" in caplog.text and "wren" not in caplog.text


def test_the_summary_names_the_files_whose_sample_rate_cannot_hold_a_class(tmp_path):
    data_file = tone_corpus(tmp_path, *BEEPS)
    assert "cannot be measured" not in describe(load_corpus(data_file))
    audio, _ = soundfile.read(tmp_path / "strong/2.wav")
    soundfile.write(tmp_path / "strong/2.wav", resample_poly(audio, 1, 4), 4000)
    assert "At 4,000 Hz, high cannot be measured. These files have that rate: 2.wav" in describe(load_corpus(data_file))
