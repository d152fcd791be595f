import h5py
import numpy as np
import pytest
from conftest import quick_config

from pmam_plugin import pipeline
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.hdf5 import EmbeddingFiles, embeddings_file
from pmam_plugin.errors import InputError
from pmam_plugin.prediction import Detector


@pytest.fixture
def embeddings(data_file, tmp_path):
    """In the baseline's format. Each clip's embeddings hold its number, and the rows are in reverse."""
    for name, split in load_corpus(data_file).splits.items():
        with h5py.File(embeddings_file(tmp_path, name), "w") as file:
            file["filenames"] = [r.id for r in split.recordings][::-1]
            numbers = np.arange(len(split.recordings))[::-1, None, None]
            file["frame_embeddings"] = (
                numbers + np.random.default_rng(0).normal(0, 0.1, (len(numbers), 12, 99))
            ).astype("f4")
    return tmp_path


def test_stored_embeddings_are_found_by_name_and_checked(embeddings, data_file):
    corpus = load_corpus(data_file)
    found = EmbeddingFiles(embeddings, corpus, 12).arrays_of(corpus.splits["test"].recordings).read([3])[0].numpy()
    assert (found.shape, round(found.mean())) == ((99, 12), 3)
    with pytest.raises(InputError, match="12 wide, and the model's 768"):
        EmbeddingFiles(embeddings, corpus, 768)
    with h5py.File(embeddings / "devtest.hdf5", "a") as file:
        file["filenames"][0] = "other"
    with pytest.raises(InputError, match=r"devtest\.hdf5: has no embeddings for test_00010"):
        EmbeddingFiles(embeddings, corpus, 12)


def test_pmam_trains_on_stored_embeddings(embeddings, data_file):
    config = quick_config("model.backbone={name: stored, options: {width: 12}}", f"embeddings={embeddings}")
    assert pipeline.run(config, data_file, embeddings / "run")["test"]["sebb"]["coverage"]["scored"] == 11
    with pytest.raises(InputError, match="reads stored embeddings"):
        Detector.load(embeddings / "run").scores(np.zeros(100), 16_000)
