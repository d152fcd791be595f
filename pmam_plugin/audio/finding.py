"""Finding audio files: those that a user points at, and those that a label file names."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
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
    """What a folder holds at any depth, apart from the hidden files that operating systems leave."""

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
            if entry.name.startswith((".", "~$")) or entry.name in LITTER:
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
        ancestor = os.path.commonpath(names)
        names = {path: path.relative_to(ancestor).as_posix() for path in names}
    stems = Counter(folded(clip_id(name)) for name in names.values())
    inputs: dict[str, Input] = {}
    for path, name in sorted(names.items()):
        identifier = clip_id(name) if stems[folded(clip_id(name))] == 1 else name
        while folded(identifier) in inputs:  # some file systems ignore letter case
            identifier += "_"
        inputs[folded(identifier)] = Input(path, name, identifier)
    return list(inputs.values())


def _names_in(path: Path) -> dict[Path, str]:
    if not path.is_dir():
        return {path: path.name}
    files = find_audio(path)
    if not files:
        raise InputError(f"{path}: holds no audio files.")
    return {file: file.relative_to(path).as_posix() for file in files}


class AudioFolder:
    """Finds the file that a label means, even with its suffix left off or its letter case changed.

    Args:
        path: The folder.
        any_depth: Whether a name may leave out folders that the file is in, or give those of another machine.
    """

    def __init__(self, path: Path, *, any_depth: bool = False) -> None:
        self.path = path
        self.any_depth = any_depth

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

    def has_folder(self, name: str) -> bool:
        """Whether some audio lies in a subfolder of that name."""
        return folded(name) in self._folders

    def find(self, name: str, origin: object, near: Sequence[str] = ()) -> Path | None:
        """The file called `name`, if there is one.

        Args:
            name: With forward slashes.
            origin: What to blame if several files fit.
            near: The folders that lead to the label file. Where they mirror the audio's, they tell namesakes apart.
        """
        if not self.any_depth and (self.path / name).is_file():
            return self.path / name
        found = self._in_mirrored_folder(name, near) if near else None
        if found is None:
            found = self._by_path.get(folded(name), [])
            if self.any_depth and not found:
                found = [file for file in self._namesakes(name) if self._fits(file, name)]
        if len(found) > 1:
            raise InputError(f"{origin}: '{name}' could be any of {some_of(sorted(found))}.")
        return found[0] if found else None

    def _in_mirrored_folder(self, name: str, near: Sequence[str]) -> list[Path] | None:
        """What a bare name means in the audio folder that `near` ends with, or None if it ends with none."""
        if "/" in name:
            return None
        for first in range(len(near)):
            mirrored = folded("/".join(near[first:]))
            if mirrored in self._folders:
                if exact := self._by_path.get(f"{mirrored}/{folded(name)}"):
                    return exact
                return [file for file in self._namesakes(name) if f"/{mirrored}/" in f"/{folded(self.name_of(file))}"]
        return None

    @cached_property
    def _folders(self) -> set[str]:
        """Every run of consecutive folder names on the way to an audio file."""
        parents = {tuple(folded(self.name_of(file)).split("/")[:-1]) for file in self.files}
        return {
            "/".join(parts[first:stop])
            for parts in parents
            for first in range(len(parts))
            for stop in range(first + 1, len(parts) + 1)
        }

    def _namesakes(self, name: str) -> list[Path]:
        return self._by_name.get(folded(PurePosixPath(name).name), [])

    @cached_property
    def _by_path(self) -> dict[str, list[Path]]:
        return self._index(self.name_of)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        return self._index(lambda file: file.name)

    def _index(self, name_of: Callable[[Path], str]) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in self.files:
            name = name_of(file)
            index[folded(name)].append(file)
            index[folded(clip_id(name))].append(file)
        return dict(index)

    def _fits(self, file: Path, name: str) -> bool:
        """Labels may give fewer folders than the file has, or more, as a path on another machine does; not others."""
        ours = folded(self.name_of(file)).split("/")[:-1]
        theirs = folded(name.removeprefix("./")).split("/")[:-1]
        return all(our == their for our, their in zip(reversed(ours), reversed(theirs), strict=False))
