import pytest

from pmam_plugin.corpus.data_file import DataFile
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
