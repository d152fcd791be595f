"""Fetching DESED through the `desed` package, into the layout that the baseline's config expects."""

import contextlib
import functools
import logging
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, Source, write_data_file
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.errors import Faults, InputError
from pmam_plugin.files import replacing
from pmam_plugin.labels.tables import read_table, write_table

log = logging.getLogger(__name__)


class SplitPaths(NamedTuple):
    """Where a split's audio and its list of clips go."""

    audio: str
    table: str


class MissingClip(NamedTuple):
    """A clip that could not be had."""

    split: str
    filename: str
    cause: str


METADATA_URL = "https://zenodo.org/record/4639776/files/audioset_metadata.tar.gz?download=1"
STRONG_LABELS_URL = "https://zenodo.org/record/6444477/files/audioset_strong.tsv?download=1"
SYNTHETIC_URL = "https://zenodo.org/record/6026841/files/dcase_synth.zip?download=1"
REAL = {
    "strong": SplitPaths("audio/train/strong_label_real", "metadata/train/audioset_strong.tsv"),
    "weak": SplitPaths("audio/train/weak", "metadata/train/weak.tsv"),
    "unlabeled": SplitPaths("audio/train/unlabel_in_domain", "metadata/train/unlabel_in_domain.tsv"),
    "test": SplitPaths("audio/validation/validation", "metadata/validation/validation.tsv"),
}
SYNTHETIC = {
    split: SplitPaths(f"dcase_synth/audio/{part}/soundscapes", f"dcase_synth/metadata/{part}/soundscapes.tsv")
    for split, part in (("synth", "train/synthetic21_train"), ("synth_val", "validation/synthetic21_validation"))
}
ARRIVALS = "new"  # in the scratch folder; everything arrives there first, so what is in place is whole


def download_desed(folder: Path, jobs: int = 3) -> list[MissingClip]:
    """Fetch what is not there yet, `jobs` clips at a time, and write data.yaml and missing.tsv."""
    desed = _working_desed()
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # desed works in the current directory, and deletes whatever is called tmp there.
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch, contextlib.chdir(scratch):
        _fetch_archives(desed, folder)
        missing = [clip for split in REAL for clip in _fetch_clips(desed, folder, split, jobs)]
    write_table(folder / "missing.tsv", MissingClip._fields, missing)
    if not (folder / DATA_FILE_NAME).exists():
        sources = {
            split: Source(
                Path(place.audio), kind_of(split).labelling, None if split == "unlabeled" else Path(place.table)
            )
            for split, place in (REAL | SYNTHETIC).items()
        }
        write_data_file(folder, sources)
    return missing


def _working_desed() -> Any:
    """The desed package, if it has what it needs to save a clip. Otherwise it would fetch each and discard it."""
    faults = Faults()
    if lacking := [program for program in ("ffmpeg", "ffprobe") if not shutil.which(program)]:
        faults.add(InputError(f"Downloading needs {' and '.join(lacking)} on the PATH. Install FFmpeg."))
    try:
        import desed
    except ImportError as error:
        faults.add(
            InputError(f"Downloading needs this package's [download] extra, and Python 3.13 or older ({error}).")
        )
    else:
        if not version("librosa").startswith("0."):
            faults.add(InputError("The desed package cannot save a clip with librosa 1. Run pip install 'librosa<1'."))
    faults.raise_any()
    return desed


def _fetch_archives(desed: Any, folder: Path) -> None:
    unpack = functools.partial(desed.download.download_and_unpack_archive, destination_folder=ARRIVALS)
    _fetch(METADATA_URL, folder, [place.table for split, place in REAL.items() if split != "strong"], unpack)
    _fetch(SYNTHETIC_URL, folder, ["dcase_synth"], functools.partial(unpack, archive_format="zip"))
    _fetch(STRONG_LABELS_URL, folder, [REAL["strong"].table], functools.partial(_download_strong_labels, desed))


def _download_strong_labels(desed: Any, url: str) -> None:
    target = Path(ARRIVALS, REAL["strong"].table)
    target.parent.mkdir(parents=True, exist_ok=True)
    desed.utils.download_file_from_url(url, str(target))
    read_table(target, ["filename"])  # desed saves an error page as if it were the file


def _fetch(url: str, folder: Path, parts: Sequence[str], download: Callable[[str], object]) -> None:
    wanted = [part for part in parts if not (folder / part).exists()]
    if not wanted:
        return
    try:
        download(url)
        for part in wanted:
            with replacing(folder / part) as draft:
                shutil.move(Path(ARRIVALS, part), draft)
    except (OSError, EOFError, zipfile.BadZipFile, InputError) as error:
        raise InputError(f"{url}: the download failed ({error}). Run the same command to continue.") from error


def _fetch_clips(desed: Any, folder: Path, split: str, jobs: int) -> list[MissingClip]:
    audio = folder / REAL[split].audio
    names = dict.fromkeys(row.cells["filename"] for row in read_table(folder / REAL[split].table, ["filename"]))
    wanted = [name for name in names if not _is_whole(audio / name)]
    log.info("%s: %d of %d clips to fetch", split, len(wanted), len(names))
    if not wanted:
        return []
    for name in wanted:  # desed skips any file that exists, so one that was cut off is set aside
        if (audio / name).exists():
            (audio / name).replace(audio / f"{name}.damaged")
    failures = desed.download.download_audioset_files(wanted, str(audio), n_jobs=jobs, missing_files_tsv="failed.tsv")
    causes = dict(failures.to_numpy().tolist()) if len(failures) else {}
    lost = [name for name in wanted if not _is_whole(audio / name)]
    return [MissingClip(split, name, " ".join(causes.get(name, "no audio").split())) for name in lost]


def _is_whole(path: Path) -> bool:
    try:
        return not audio_header(path).cut_off
    except InputError:
        return False
