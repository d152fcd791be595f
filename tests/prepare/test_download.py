"""`pmam download` against a stand-in for the desed package, with desed 1.3.8's signatures and habits."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import write_tone

from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.prepare import download


def write_labels(path, split):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{split}{number}.wav\t0\t1\tDog" for number in range(3)]
    path.write_text("\n".join(["filename\tonset\toffset\tevent_label", *rows]))


class StandIn:
    def __init__(self):
        self.download = self.utils = self
        self.requests, self.unavailable = [], set()

    def download_file_from_url(self, url, target_destination):
        self.requests.append(url)
        write_labels(Path(target_destination), "strong")
        if url in self.unavailable:
            Path(target_destination).write_text("<html>Too many requests</html>")

    def download_and_unpack_archive(self, url, destination_folder, archive_format="gztar"):
        self.requests.append(url)
        assert archive_format == ("zip" if ".zip" in url else "gztar")
        for split, (audio, labels) in (download.SYNTHETIC if ".zip" in url else download.REAL).items():
            write_labels(Path(destination_folder, labels), split)
            for number in range(3 if ".zip" in url else 0):
                write_tone(Path(destination_folder, audio, f"{split}{number}.wav"))
            if url in self.unavailable:
                raise OSError("connection reset")

    def download_audioset_files(
        self, filenames, result_dir, n_jobs=1, chunk_size=10, missing_files_tsv="..", platform="youtube"
    ):
        self.requests += filenames
        for name in set(filenames) - self.unavailable:
            if not Path(result_dir, name).exists():
                write_tone(Path(result_dir, name))
        shutil.rmtree("tmp", ignore_errors=True)
        return pd.DataFrame([[name, "Video\nunavailable"] for name in filenames if name in self.unavailable])


@pytest.fixture
def desed(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "desed", StandIn())
    monkeypatch.setattr(shutil, "which", lambda program: program)
    monkeypatch.setattr(download, "version", lambda _: "0.11.0")
    monkeypatch.chdir(tmp_path)
    return sys.modules["desed"]


def test_it_lists_what_is_missing_and_fetches_only_that_the_next_time(desed, tmp_path):
    (tmp_path / "tmp").mkdir()
    desed.unavailable = {"weak1.wav"}
    assert download.download_desed(Path("out")) == [("weak", "weak1.wav", "Video unavailable")]
    assert "weak1.wav" in Path("out/missing.tsv").read_text()
    assert (tmp_path / "tmp").exists()
    corpus = load_corpus(Path("out/data.yaml"))
    assert {name: len(split.recordings) for name, split in corpus.splits.items()} == {
        **dict.fromkeys(["strong", "synth", "unlabeled", "synth_val", "test"], 3),
        "weak": 2,
    }
    cut = corpus.splits["test"].recordings[0].path
    cut.write_bytes(cut.read_bytes()[:1000])
    desed.requests, desed.unavailable = [], set()
    assert download.download_desed(Path("out")) == []
    assert desed.requests == ["weak1.wav", "test0.wav"]


@pytest.mark.parametrize("url", [download.SYNTHETIC_URL, download.STRONG_LABELS_URL])
def test_a_failed_download_leaves_nothing_that_passes_for_whole(desed, url):
    desed.unavailable = {url}
    with pytest.raises(InputError, match="the download failed"):
        download.download_desed(Path("out"))
    desed.requests, desed.unavailable = [], set()
    assert download.download_desed(Path("out")) == []
    assert desed.requests[0] == url


def test_nothing_is_fetched_without_ffprobe(desed, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program: program != "ffprobe")
    with pytest.raises(InputError, match="needs ffprobe on the PATH"):
        download.download_desed(Path("out"))
    assert not desed.requests
    assert not Path("out").exists()


def test_nothing_is_fetched_if_desed_cannot_save_a_clip(desed, monkeypatch):
    monkeypatch.setattr(download, "version", lambda _: "1.0.1")
    with pytest.raises(InputError, match=r"cannot save a clip.*librosa<1"):
        download.download_desed(Path("out"))
    assert not desed.requests
