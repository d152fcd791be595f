import ntpath
import shutil
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest
import yaml

from pmam_plugin.corpus import data_file
from pmam_plugin.corpus.data_file import DataFile, relative_path
from pmam_plugin.errors import InputError


def test_a_stock_configs_paths_start_at_its_recipe_and_can_be_made_absolute(tmp_path, monkeypatch):
    for folder in ("recipe/confs", "recipe/audio", "recipe/metadata", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    config = tmp_path / "recipe/confs/pretrained.yaml"
    config.write_text("data: {test_folder: audio, test_dur: metadata/not_yet.tsv, fs: 16000}")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert DataFile(config).portable()["data"] == {
        "test_folder": str(tmp_path / "recipe/audio"),
        "test_dur": str(tmp_path / "recipe/metadata/not_yet.tsv"),
        "fs": 16_000,
    }
    (tmp_path / "elsewhere/audio").mkdir()
    with pytest.raises(InputError, match=r"test_folder could be .* or "):
        DataFile(config).portable()


def test_a_runs_data_follows_a_copy_of_the_whole_project_and_stays_when_the_run_moves_alone(tmp_path):
    for folder in ("project/audio", "project/run", "archive"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "project/data.yaml").write_text("data: {unlabeled_folder: audio}")
    content = DataFile(tmp_path / "project/data.yaml").portable(tmp_path / "project/run")
    (tmp_path / "project/run/config.yaml").write_text(yaml.safe_dump(content))
    shutil.copytree(tmp_path / "project", tmp_path / "copy")
    shutil.move(tmp_path / "project/run", tmp_path / "archive")
    assert DataFile(tmp_path / "copy/run/config.yaml").locate("unlabeled_folder") == tmp_path / "copy/audio"
    assert DataFile(tmp_path / "archive/run/config.yaml").locate("unlabeled_folder") == tmp_path / "project/audio"


def test_a_path_on_another_windows_drive_is_given_in_full(monkeypatch):
    monkeypatch.setattr(data_file, "os", SimpleNamespace(path=ntpath))
    monkeypatch.setattr(data_file, "Path", PureWindowsPath)
    assert relative_path(PureWindowsPath(r"E:\cards"), PureWindowsPath(r"C:\data")).as_posix() == "E:/cards"
    assert relative_path(PureWindowsPath(r"C:\cards"), PureWindowsPath(r"C:\data")).as_posix() == "../cards"
