import shutil

import pytest
from conftest import edited_data, quick_config, results_of

from pmam_plugin import pipeline
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.leakage import DataUse, data_use, read_data_use, without_leaks
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster

UNTUNED = "postprocess.median.tune=false"


@pytest.fixture
def leaky(data_file, tmp_path):
    """The first three test clips are a strongly labelled, a validation and an unlabelled one of the finished run."""
    corpus = shutil.copytree(data_file.parent, tmp_path / "corpus")
    for number, split in enumerate(["strong", "synth_val", "unlabeled"]):
        shutil.copy(corpus / split / f"{split}_00000.wav", corpus / f"test/test_0000{number}.wav")
    return edited_data(corpus / "data.yaml", tmp_path / "data.yaml", without=["strong", "weak", "unlabeled"])


def test_an_ensemble_is_not_scored_on_what_a_member_learned_from(finished_run, leaky, tmp_path):
    model = shutil.copytree(finished_run / "model", tmp_path / "copied")
    results = pipeline.ensemble([model], quick_config(UNTUNED), leaky, tmp_path / "both")
    assert results["heard"] == {"test": {"left_out": ["test_00000", "test_00001"], "pretrained_on": ["test_00002"]}}
    assert results["test"]["median"]["coverage"]["scored"] == 9
    again = pipeline.score_saved(tmp_path / "both", quick_config(), leaky, tmp_path / "again")
    assert again["heard"] == results["heard"]


def test_a_run_says_which_test_clips_its_trunk_was_pretrained_on(finished_run, leaky, tmp_path):
    settings = [f"start_from={finished_run}", f"classes={results_of(finished_run)['classes']}", UNTUNED]
    results = pipeline.run(quick_config(*settings, "finetune.full.epochs=0"), leaky, tmp_path / "run")
    assert results["heard"] == {"test": {"left_out": [], "pretrained_on": ["test_00000", "test_00002"]}}
    assert results["test"]["median"]["coverage"]["scored"] == 11
    assert read_data_use(finished_run / "trunk")[0] in read_data_use(tmp_path / "run/model")


def test_another_download_of_an_audioset_clip_is_known_by_its_name(detector, data_file, tmp_path):
    (tmp_path / "audio").mkdir()
    names = ["Y0KarxIguv18_180.000_190.000", "Y0KarxIguv18_200.000_210.000"]
    for number, name in enumerate(names):
        shutil.copy(data_file.parent / f"test/test_0000{number}.wav", tmp_path / f"audio/{name}.wav")
    (tmp_path / "test.tsv").write_text(
        "filename\tonset\toffset\tevent_label\n" + "".join(f"{n}.wav\t0\t1\tBeep\n" for n in names)
    )
    (tmp_path / "data.yaml").write_text("data: {test_folder: audio, test_tsv: test.tsv}")
    config = quick_config()
    folder = RunFolder(tmp_path / "run", Cluster(config.runtime), 0)
    run = RunContext.open(config, folder, load_corpus(tmp_path / "data.yaml"), detector.members[0].model.trunk)
    kept = without_leaks(run, [DataUse("trained", 8000, ["other samples"], names[:1])]).run
    assert [recording.id for recording in kept.corpus.splits["test"].recordings] == names[1:]
    with pytest.raises(InputError, match="learned from every test clip"):
        without_leaks(run, [data_use(run, "trained", ["test"])])
