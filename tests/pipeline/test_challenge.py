"""DESED together with MAESTRO, and what a submission needs."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import edited_data, quick_config, write_tone

from pmam_plugin import pipeline
from pmam_plugin.audio.cache import cached_audio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.clips import Clips
from pmam_plugin.prediction import Detector
from pmam_plugin.report.systems import load_systems


@pytest.fixture(scope="module")
def both_datasets(data_file, tmp_path_factory):
    folder, keys = tmp_path_factory.mktemp("maestro"), {}
    for part, takes in (("train", (0, 1)), ("val", (2,))):
        rows = ["filename\tonset\toffset\tevent_label\tconfidence"]
        for take in takes:
            for start in range(3):
                name = f"city_center_{take:02d}-{start * 100:06d}-{start * 100 + 200:06d}.wav"
                write_tone(folder / part / name, pitch=300 + 100 * take + start)
                rows += [f"{name}\t0\t1\tpeople talking\t0.7", f"{name}\t0\t2\tchildren voices\t0.3"]
        (folder / f"{part}.tsv").write_text("\n".join(rows))
        keys |= {f"real_maestro_{part}_folder": folder / part, f"real_maestro_{part}_tsv": folder / f"{part}.tsv"}
    for name in ("strong", "synth_val", "test"):
        keys[f"{name}_tsv"] = folder / f"{name}.tsv"
        keys[f"{name}_tsv"].write_text((data_file.parent / f"{name}.tsv").read_text().replace("Beep", "Speech"))
    return edited_data(data_file, folder / "data.yaml", without=["weak", "synth"], **keys)


def test_soft_labels_aliases_and_class_masks(both_datasets, tmp_path):
    corpus = load_corpus(both_datasets)
    audio = {r.path: cached_audio(r.path, 16_000, tmp_path) for s in corpus.splits.values() for r in s.recordings}
    clips = Clips(corpus, audio, FrameGrid(16_000, 640, 50))
    batch, names = clips[[clips.positions["maestro"][0], clips.positions["strong"][0]]], np.array(corpus.classes)
    assert batch.strong[0, [0, 49], corpus.classes.index("Speech")].tolist() == pytest.approx([0.7, 0.3])
    assert set(names[batch.class_mask[0]]) == {*maestro.CLASSES, "Speech"}
    assert set(names[batch.class_mask[1]]) == {"Chirp", "Engine", "Hiss", "Siren", "Speech"}


def test_whole_recordings_are_held_out_from_each_scene(both_datasets):
    splits = load_corpus(both_datasets).splits
    recordings = [
        {maestro.locate_chunk(r.id)[0] for r in splits[name].recordings} for name in ("maestro", "maestro_val")
    ]
    assert sorted(map(list, recordings)) == [["city_center_00"], ["city_center_01"]]
    chunks = [f"{scene}_{take:02d}-0-100" for scene, takes in (("a_b", 20), ("c", 1)) for take in range(takes)]
    assert [name[:3] for name in maestro.held_out_recordings(chunks)] == ["a_b"] * 2


def test_a_run_on_both_datasets_gives_what_a_submission_needs(both_datasets, tmp_path):
    pipeline.run(quick_config("pretrain.iterations=1", "runtime.energy_country=FRA"), both_datasets, tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    stock = {name.split("/", 2)[2]: value for name, value in results["stock"]["sebb"].items()}
    assert stock["psds1/sed_scores_eval"] == results["test"]["sebb"]["psds1_dcase"]
    assert stock["segment_mpauc/sed_scores_eval"] == results["maestro_test"]["sebb"]["mpauc"]
    assert results["macs"] > 0
    (system,) = load_systems([tmp_path], dcase=True).systems
    ranking, mpauc = (system.mean("sebb", metric) for metric in ("ranking", "mpauc"))
    assert ranking.value == pytest.approx(stock["psds1/sed_scores_eval"] + stock["segment_mpauc/sed_scores_eval"])
    assert mpauc.resampled == pytest.approx(mpauc.value)  # there is one recording to draw
    assert len(list((tmp_path / "scores/maestro/raw").iterdir())) == 3
    filters = Detector.load(tmp_path).chosen("sebb").filters
    assert (filters["car"].method, filters["Speech"].method) == ("segments", "sebb")
    training, test = (pd.read_csv(tmp_path / f"codecarbon/emissions_{kind}.csv") for kind in ("training", "test"))
    assert [*training["project_name"], *test["project_name"]] == list(results["timings"])
    assert (training["energy_consumed"] > 0).all()
