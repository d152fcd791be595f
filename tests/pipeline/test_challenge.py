"""DESED together with MAESTRO, stored embeddings, and what a submission needs."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
from conftest import edited_data, quick_config, tiny_model, write_tone

from pmam_plugin import pipeline
from pmam_plugin.audio.cache import cached_audio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.labels import Event
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.hdf5 import FILE_NAMES, StoredEmbeddings
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.long_form import join_chunks, long_form_metrics
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.models.macs import count_macs
from pmam_plugin.prediction import Detector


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


def test_overlap_add_and_partial_auc_by_hand():
    def chunk(*values):
        return Scores(np.arange(5) / 2, np.array(values)[:, None], ("car",))

    scores = {
        "r-000000-000200": chunk(0.8, 1, 0.2, 0.2),
        "r-000100-000300": chunk(0.6, 0.6, 0.3, 0.3),
        "r-000200-000400": chunk(0.1, 0.1, 0, 0),
    }
    assert join_chunks(scores, {})["r"].values[:, 0] == pytest.approx([0.9, 0.4, 0.2, 0])
    events = {clip: [] for clip in scores} | {
        "r-000000-000200": [Event(0, 1, "car")],
        "r-000200-000400": [Event(0, 1, "car")],
    }
    metrics = long_form_metrics(scores, Reference(events, {}, 3))
    assert (metrics["mpauc"], metrics["mauc"]) == pytest.approx((0.5, 0.75))


def test_a_run_on_both_datasets_gives_what_a_submission_needs(both_datasets, tmp_path):
    pipeline.run(quick_config("pretrain.iterations=1", "runtime.energy_country=FRA"), both_datasets, tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    stock = {name.split("/", 2)[2]: value for name, value in results["stock"]["sebb"].items()}
    assert stock["psds1/sed_scores_eval"] == results["test"]["sebb"]["psds1_dcase"]
    assert stock["segment_mpauc/sed_scores_eval"] == results["maestro_test"]["sebb"]["mpauc"]
    assert results["macs"] > 0
    assert len(list((tmp_path / "scores/maestro/raw").iterdir())) == 3
    filters = Detector.load(tmp_path).chosen("sebb").filters
    assert (filters["car"].method, filters["Speech"].method) == ("segments", "sebb")
    training, test = (pd.read_csv(tmp_path / f"codecarbon/emissions_{kind}.csv") for kind in ("training", "test"))
    assert [*training["project_name"], *test["project_name"]] == list(results["timings"])
    assert (training["energy_consumed"] > 0).all()


def test_macs_by_hand():
    model = tiny_model("model.cnn=null", "model.backbone.options={layers: 0}", "model.context.blocks=1", seconds=10)
    frames, width = 250, 64
    mel = 1000 * 201 * 40
    linear = frames * (40 * 8 * width + width * width * (1 + 3 + 1 + 2) + width * 3) + 2 * frames * width * width
    attention = frames * width * (frames + 2 * frames + frames)  # keys, distances, values
    assert count_macs(model) == mel + linear + attention


@pytest.fixture
def embeddings(data_file, tmp_path):
    """In the baseline's format. Each clip's embeddings hold its number, and the rows are in reverse."""
    for name, split in load_corpus(data_file).splits.items():
        with h5py.File(tmp_path / f"{FILE_NAMES[name]}.hdf5", "w") as file:
            file["filenames"] = [r.id for r in split.recordings][::-1]
            numbers = np.arange(len(split.recordings))[::-1, None, None]
            file["frame_embeddings"] = (
                numbers + np.random.default_rng(0).normal(0, 0.1, (len(numbers), 12, 99))
            ).astype("f4")
    return tmp_path


def test_stored_embeddings_are_found_by_name_and_checked(embeddings, data_file):
    corpus = load_corpus(data_file)
    found = StoredEmbeddings(embeddings, corpus, 12).read(corpus.splits["test"].recordings[3].path)
    assert (found.shape, round(found.mean())) == ((99, 12), 3)
    with pytest.raises(InputError, match="12 wide, and the model's 768"):
        StoredEmbeddings(embeddings, corpus, 768)
    with h5py.File(embeddings / "devtest.hdf5", "a") as file:
        file["filenames"][0] = "other"
    with pytest.raises(InputError, match=r"devtest\.hdf5: has no embeddings for test_00010"):
        StoredEmbeddings(embeddings, corpus, 12)


def test_pmam_trains_on_stored_embeddings(embeddings, data_file):
    config = quick_config("model.backbone={name: stored, options: {width: 12}}", f"embeddings={embeddings}")
    assert pipeline.run(config, data_file, embeddings / "run")["test"]["sebb"]["coverage"]["scored"] == 11
    with pytest.raises(InputError, match="reads stored embeddings"):
        Detector.load(embeddings / "run").scores(np.zeros(100), 16_000)
