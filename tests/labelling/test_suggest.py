import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from conftest import noise, quick_crnn, write_tone
from tones import quick_small, timm_folder, tone_corpus

from pmam_plugin import Detector, InputError, pipeline
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.labelling import suggest
from pmam_plugin.labelling.features import FeatureExtractor
from pmam_plugin.labelling.segments import excerpts_of
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.storage import read_weights
from pmam_plugin.prediction import Scorer
from pmam_plugin.prepare.init import initialise


def check_in_audacity(folder, truth):
    """Do what a careful person would."""
    for path in (folder / "audacity").iterdir():
        lines = []
        for line in path.read_text().splitlines():
            onset, offset, label = line.split("\t")
            if label == "Unchecked":
                lines.append(f"{onset}\t{offset}\tAnnotated")
                inside = [event for event in truth[path.stem] if float(onset) <= event.onset < float(offset) - 0.01]
                lines += [f"{event.onset}\t{event.offset}\t{event.label}" for event in inside]
        path.write_text("\n".join(lines))


def stage_names(results):
    return [stage.rpartition("-")[0] for stage in results["stages"]]


def test_the_loop_from_no_labels_pretrains_once_and_suggests_nothing_twice(tmp_path, pmam):
    source = tone_corpus(tmp_path / "tones", {"low": 500, "high": 1500}, 0.1, 8000, counts={"strong": 10}, events=10)
    truth = {recording.id: recording.events for recording in load_corpus(source).splits["strong"].recordings}
    audio, data, run = tmp_path / "tones/strong", tmp_path / "data", tmp_path / "run"
    (tmp_path / "timm").mkdir()
    config = quick_small(timm_folder(tmp_path / "timm"), "finetune.self_training=false")
    pipeline.run(config, initialise(audio, [], data), run)
    pretrained = read_weights(run / "trunk/model.safetensors")

    first = suggest(run, audio, tmp_path / "first", minutes=0.5)
    assert sum(one.offset - one.onset for one in first) == 30
    assert not any(one.detections for one in first)
    check_in_audacity(tmp_path / "first", truth)
    results = pipeline.run(config, initialise(audio, [tmp_path / "first"], data), run)
    assert stage_names(results)[:3] == ["initial", "pretraining-reused", "finetune-full"]
    assert results["heard"] == {}
    assert results["config"]["model"]["backbone"]["options"]["lowest"] > 0  # the labels still decide
    torch.testing.assert_close(read_weights(run / "trunk/model.safetensors"), pretrained, rtol=0, atol=0)

    assert "4 stretches" in pmam("suggest", run, audio, "--minutes", 0.2, "--out", tmp_path / "second")
    second = json.loads((tmp_path / "second/suggestions.json").read_text())["stretches"]
    corpus = load_corpus(data / "data.yaml")
    held_out = {r.path.name for role in ("validation", "test") for r in corpus.recordings_with_role(role)}
    assert held_out and not held_out & {one["filename"] for one in second}
    assert not {(one.recording.name, one.onset) for one in first} & {(one["filename"], one["onset"]) for one in second}
    assert [one["reason"].split()[0] for one in second[:3]] == ["Doubtful:", "Unlike", "A"]


def test_one_odd_sound_in_an_hour_of_noise_is_suggested(finished_run, tmp_path):
    audio = noise(4200) / 10
    audio[100 * 16_000 : 101 * 16_000] += 0.5 * np.sin(2 * np.pi * 3000 * np.arange(16_000) / 16_000)
    (tmp_path / "audio").mkdir()
    soundfile.write(tmp_path / "audio/night.wav", audio, 16_000)
    shutil.copytree(finished_run / "trunk", tmp_path / "run/trunk")
    found = suggest(tmp_path / "run", tmp_path / "audio", tmp_path / "out", minutes=1, seconds=3)
    assert 99 in [one.onset for one in found]


def test_detections_are_the_detectors_own_in_the_recordings_seconds(detector, tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, noise(13, 22_050), 22_050, "FLOAT")
    samples = soundfile.read(path, dtype="float32")[0][4 * 22_050 :]
    scores = detector.postprocess(detector.scores(samples, 22_050))
    eager = detector.adjusted(dict(zip(scores.classes, np.median(scores.values, 0).tolist(), strict=True)))
    heard = FeatureExtractor(eager.members[0].model.trunk, eager).extract(excerpts_of(path, [(4, 13)], 9), "")
    expected = eager.events(samples, 22_050)
    assert expected
    assert [event[2:] for event in heard[0].events] == [event[2:] for event in expected]
    assert np.allclose([event[:2] for event in heard[0].events], np.add([event[:2] for event in expected], 4))


def test_odd_names_stay_text_and_a_bad_file_stops_nothing(finished_run, tmp_path, caplog):
    write_tone(tmp_path / "audio/=<b>é.wav", 0.01, 44_100, channels=2)
    (tmp_path / "audio/bad.wav").write_bytes(b"RIFF")
    (found,) = suggest(finished_run / "model", tmp_path / "audio", tmp_path / "out")
    assert (found.onset, found.offset) == (0, 0.01)
    assert "bad.wav" in caplog.text
    page = (tmp_path / "out/listen.html").read_text(encoding="utf-8")
    assert "=&lt;b&gt;é.wav" in page and "data:audio/mpeg" in page and "http" not in page.replace("http-equiv", "")
    assert "\t=<b>" not in (tmp_path / "out/suggestions.selections.txt").read_text(encoding="utf-8")


def test_a_crnn_can_suggest(detector, tmp_path):
    model = add_heads(build_trunk(quick_crnn("crnn").model, 2), detector.classes)
    Detector([Scorer(model)], detector.postprocessing).save(tmp_path / "model")
    write_tone(tmp_path / "audio/a.wav", 7)
    assert len(suggest(tmp_path / "model", tmp_path / "audio", tmp_path / "out", seconds=3)) == 3


def test_refusals_come_before_any_output(finished_run, data_file, tmp_path):
    audio = data_file.parent / "test"
    with pytest.raises(InputError, match="has no audio left to label"):
        suggest(finished_run, audio, tmp_path / "out")
    with pytest.raises(InputError, match="minutes to suggest are above 0"):
        suggest(finished_run, audio, tmp_path / "out", minutes=float("nan"))
    with pytest.raises(InputError, match="has no channel 2"):
        suggest(finished_run, audio, tmp_path / "out", channel=2)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="already holds something"):
        suggest(finished_run, audio, finished_run)
