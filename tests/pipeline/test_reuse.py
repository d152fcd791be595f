import shutil

import pytest
from conftest import quick_config

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.prepare.init import initialise


@pytest.fixture
def project(data_file, tmp_path):
    """Eight recordings, pretrained on before any had labels, and the data file once they all have."""
    shutil.copytree(data_file.parent / "strong", tmp_path / "audio")
    pipeline.run(quick_config(), described(tmp_path), tmp_path / "run")
    described(tmp_path, data_file.parent / "strong.tsv")
    return tmp_path


def described(folder, *labels):
    data = initialise(folder / "audio", labels, folder / "data")
    if "audio_max_len" not in data.read_text():
        data.write_text(data.read_text() + "  audio_max_len: 2\n")
    return data


def reuses(project, config=None, data="data/data.yaml"):
    results = pipeline.run(config or quick_config(), project / data, project / "run", pretrain_only=True)
    names = {stage.rpartition("-")[0] for stage in results["stages"]}
    assert ("pretraining-reused" in names) != ("pretrain-1" in names)
    return "pretraining-reused" in names


def test_labels_alone_keep_the_pretraining_even_when_the_run_continues_from_its_config(project):
    assert reuses(project)
    for path in (project / "audio").iterdir():
        path.touch()
    assert reuses(project, load_config(str(project / "run/config.yaml")))


def test_other_settings_pretrain_again(project):
    assert not reuses(project, quick_config("pretrain.mask.ratio=0.3"))


def test_new_unlabelled_audio_is_pretrained_on(project, data_file):
    shutil.copy(next((data_file.parent / "unlabeled").iterdir()), project / "audio")
    described(project, data_file.parent / "strong.tsv")
    assert not reuses(project)


def test_pretraining_that_heard_what_is_now_held_out_is_not_used(project, data_file):
    data = initialise(project / "audio", [data_file.parent / "strong.tsv"], project / "afresh", validation=0.7, test=0)
    data.write_text(data.read_text() + "  audio_max_len: 2\n")
    assert len(load_corpus(data).splits["strong"].recordings) < 6
    assert not reuses(project, data="afresh/data.yaml")


def test_damaged_weights_are_not_used(project):
    for path in project.glob("run/stages/pretrain-*/trunk/model.safetensors"):
        path.write_bytes(path.read_bytes()[:100])
    assert not reuses(project)
