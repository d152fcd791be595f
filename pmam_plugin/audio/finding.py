"""Finding audio files: those that a user points at, and those that a label file names."""

import itertools
import logging
import os
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from pmam_plugin.errors import InputError, some_of

log = logging.getLogger(__name__)

PHONE_AND_VIDEO_SUFFIXES = frozenset({
    ".m4a", ".aac", ".wma", ".amr", ".mka", ".caf",
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mts",
})  # fmt: skip
AUDIO_SUFFIXES = PHONE_AND_VIDEO_SUFFIXES | {
    ".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".flac", ".wv", ".ogg", ".oga", ".opus", ".mp3",
}  # fmt: skip
LITTER = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "Thumbs.db", "desktop.ini"}


def clip_id(filename: str) -> str:
    """A file's name without its audio suffix. Names may hold other dots, as DESED's do."""
    stem, dot, suffix = filename.rpartition(".")
    return stem if dot + suffix.lower() in AUDIO_SUFFIXES else filename


def folded(name: str) -> str:
    """The same for names that differ only in letter case, spacing or how their accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@dataclass(frozen=True)
class Listing:
    """What a folder holds at any depth, apart from the hidden files and backups that programs leave."""

    files: list[Path]
    """Those with a wanted suffix, in order."""
    others: list[Path]
    """Files of other kinds, links that lead nowhere, and folders that cannot be opened."""


def list_folder(folder: Path, suffixes: Collection[str] = AUDIO_SUFFIXES) -> Listing:
    """Walk through `folder` and the folders that it links to, each once."""
    files: list[Path] = []
    others: list[Path] = []
    visited = set(folder.resolve().parents)  # a link upwards would lead out of the folder and back into it
    waiting = deque([folder] if folder.is_dir() else [])
    while waiting:
        current = waiting.popleft()
        if current.resolve() in visited:
            continue
        visited.add(current.resolve())
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except PermissionError:
            others.append(current)
            continue
        for entry in entries:
            path = current / entry.name
            if entry.name.startswith((".", "~$")) or entry.name.endswith("~") or entry.name in LITTER:
                continue
            if entry.is_symlink() and path.is_dir():
                waiting.append(path)  # last, so that a folder keeps its own name where it has one
            elif not entry.is_symlink() and entry.is_dir():
                waiting.appendleft(path)
            elif path.suffix.lower() in suffixes:
                files.append(path)
            else:
                others.append(path)
    return Listing(sorted(files), sorted(others))


def report_passed_over(folder: Path, others: Sequence[Path], wanted: str = "audio") -> None:
    """Count and name the files of `folder` that are not used, a few of each kind."""
    by_suffix = defaultdict(list)
    for path in others:
        by_suffix[path.suffix.lower()].append(path.relative_to(folder).as_posix())
    if others:
        named = "; ".join(some_of(names) for names in by_suffix.values())
        log.warning("%s: passed over %d files that are not %s that we read: %s.", folder, len(others), wanted, named)


def find_files(folder: Path, suffixes: Collection[str] = AUDIO_SUFFIXES) -> list[Path]:
    """The files with those suffixes, at any depth and in order."""
    return list_folder(folder, suffixes).files


def find_audio(folder: Path) -> list[Path]:
    """The audio files in a folder, at any depth and in order. Whatever else it holds is reported."""
    listing = list_folder(folder)
    report_passed_over(folder, listing.others)
    return listing.files


def without_converted(files: Sequence[Path]) -> list[Path]:
    """Less the videos and phone recordings that lie beside an audio file of their name, which was made from them."""
    plain = {file.with_suffix("") for file in files if file.suffix.lower() not in PHONE_AND_VIDEO_SUFFIXES}
    converted = {
        file for file in files if file.suffix.lower() in PHONE_AND_VIDEO_SUFFIXES and file.with_suffix("") in plain
    }
    if converted:
        named = some_of(sorted(converted))
        log.warning("Passed over %d files, as an audio file beside each has its name: %s.", len(converted), named)
    return [file for file in files if file not in converted]


class Input(NamedTuple):
    """A recording that a user pointed at."""

    path: Path
    name: str
    """In tables."""
    id: str
    """Of its output files."""


def name_inputs(given: Iterable[Path]) -> list[Input]:
    """Each file once, under a name that no other has: its own, its path in its folder, or a longer one if need be."""
    names: dict[Path, str] = {}
    for path in given:
        for file, name in _names_in(path).items():
            names.setdefault(Path(os.path.normpath(file.absolute())), name)
    if len({folded(clip_id(name)) for name in names.values()}) < len(names):
        names = dict(zip(names, below_common_folder(names), strict=True))
    stems = Counter(folded(clip_id(name)) for name in names.values())
    inputs: dict[str, Input] = {}
    for path, name in sorted(names.items()):
        identifier = clip_id(name) if stems[folded(clip_id(name))] == 1 else name
        while folded(identifier) in inputs:  # some file systems ignore letter case
            identifier += "_"
        inputs[folded(identifier)] = Input(path, name, identifier)
    return list(inputs.values())


def below_common_folder(paths: Collection[PurePath]) -> list[str]:
    """Each path without the folders that all share. Two Windows drives share none, and their letters are kept."""
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return ["/".join(["".join(filter(str.isalnum, path.drive)), *path.parts[1:]][shared:]) for path in paths]


def _names_in(path: Path) -> dict[Path, str]:
    if not path.is_dir():
        return {path: path.name}
    files = find_audio(path)
    if not files:
        raise InputError(f"{path}: holds no audio files.")
    return {file: file.relative_to(path).as_posix() for file in files}


class AudioFolder:
    """A folder's recordings, by their paths in it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def listing(self) -> Listing:
        """Everything in the folder."""
        return list_folder(self.path)

    @cached_property
    def files(self) -> list[Path]:
        """The recordings, in order."""
        return without_converted(self.listing.files)

    def name_of(self, file: Path) -> str:
        """A file's path inside the folder, as tables give it."""
        return file.relative_to(self.path).as_posix()

    def find(self, name: str, origin: object) -> Path | None:
        """The file of that name, in any letter case and with or without its suffix. `origin` is blamed for a doubt."""
        if (self.path / name).is_file():
            return self.path / name
        found = self._by_name.get(folded(name), [])
        if len(found) > 1:
            raise InputError(f"{origin}: '{name}' could be any of {some_of(found)}.")
        return found[0] if found else None

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in self.files:
            index[folded(self.name_of(file))].append(file)
            index[folded(clip_id(self.name_of(file)))].append(file)
        return index
