"""Fetching DESED through the `desed` package, into the layout that the baseline's config expects."""

import contextlib
import logging
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.corpus.tables import read_table, write_table
from pmam_plugin.errors import InputError
from pmam_plugin.files import replacing

log = logging.getLogger(__name__)

METADATA_URL = "https://zenodo.org/record/4639776/files/audioset_metadata.tar.gz?download=1"
STRONG_LABELS_URL = "https://zenodo.org/record/6444477/files/audioset_strong.tsv?download=1"
SYNTHETIC_URL = "https://zenodo.org/record/6026841/files/dcase_synth.zip?download=1"
# Each split's audio folder and list of clips.
REAL = {
    "strong": ("audio/train/strong_label_real", "metadata/train/audioset_strong.tsv"),
    "weak": ("audio/train/weak", "metadata/train/weak.tsv"),
    "unlabeled": ("audio/train/unlabel_in_domain", "metadata/train/unlabel_in_domain.tsv"),
    "test": ("audio/validation/validation", "metadata/validation/validation.tsv"),
}
SYNTHETIC = {
    split: (f"dcase_synth/audio/{part}/soundscapes", f"dcase_synth/metadata/{part}/soundscapes.tsv")
    for split, part in (("synth", "train/synthetic21_train"), ("synth_val", "validation/synthetic21_validation"))
}


def download_desed(folder: Path, jobs: int = 3) -> list[tuple[str, str, str]]:
    """Fetch what is not there yet, and write data.yaml and missing.tsv. Returns (split, file, cause) for the rest."""
    try:
        import desed
    except ImportError as error:
        raise InputError(f"Downloading needs this package's [download] extra ({error}).") from error
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # desed works in the current directory, and deletes whatever is called tmp there.
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch, contextlib.chdir(scratch):
        _fetch_archives(desed, folder)
        missing = [(split, *lost) for split in REAL for lost in _fetch_clips(desed, folder, split, jobs)]
    write_table(folder / "missing.tsv", ("split", "filename", "cause"), missing)
    if not (folder / "data.yaml").exists():
        block: dict[str, str] = {}
        for split, (audio, labels) in (REAL | SYNTHETIC).items():
            block |= {f"{split}_folder": audio} | ({} if split == "unlabeled" else {f"{split}_tsv": labels})
        (folder / "data.yaml").write_text(yaml.safe_dump({"data": block}, sort_keys=False), encoding="utf-8")
    return missing


def _fetch_archives(desed: Any, folder: Path) -> None:
    """Everything arrives in the scratch folder first, so what is in place is whole."""
    lists = [labels for split, (_, labels) in REAL.items() if split != "strong"]
    _fetch(METADATA_URL, folder, lists, lambda url: desed.download.download_and_unpack_archive(url, "new"))
    _fetch(
        SYNTHETIC_URL,
        folder,
        ["dcase_synth"],
        lambda url: desed.download.download_and_unpack_archive(url, "new", "zip"),
    )

    def strong_labels(url: str) -> None:
        target = Path("new", REAL["strong"][1])
        target.parent.mkdir(parents=True, exist_ok=True)
        desed.utils.download_file_from_url(url, str(target))
        next(read_table(target, ["filename"]), None)  # desed saves an error page as if it were the file

    _fetch(STRONG_LABELS_URL, folder, [REAL["strong"][1]], strong_labels)


def _fetch(url: str, folder: Path, parts: list[str], download: Callable[[str], object]) -> None:
    if wanted := [part for part in parts if not (folder / part).exists()]:
        try:
            download(url)
            for part in wanted:
                with replacing(folder / part) as draft:
                    shutil.move(Path("new", part), draft)
        except (OSError, EOFError, zipfile.BadZipFile, InputError) as error:
            raise InputError(f"{url}: the download failed ({error}). Run the same command to continue.") from error


def _fetch_clips(desed: Any, folder: Path, split: str, jobs: int) -> list[tuple[str, str]]:
    audio, labels = (folder / part for part in REAL[split])
    names = dict.fromkeys(row.cells["filename"] for row in read_table(labels, ["filename"]))
    wanted = [name for name in names if not _is_whole(audio / name)]
    log.info("%s: %d of %d clips to fetch", split, len(wanted), len(names))
    if not wanted:
        return []
    for name in wanted:  # desed skips any file that exists, so one that was cut off is set aside
        if (audio / name).exists():
            (audio / name).replace(audio / f"{name}.damaged")
    failures = desed.download.download_audioset_files(wanted, str(audio), n_jobs=jobs, missing_files_tsv="failed.tsv")
    causes = dict(failures.to_numpy().tolist()) if len(failures) else {}
    return [(name, " ".join(causes.get(name, "no audio").split())) for name in wanted if not _is_whole(audio / name)]


def _is_whole(path: Path) -> bool:
    try:
        return audio_header(path).duration > 0
    except InputError:
        return False
