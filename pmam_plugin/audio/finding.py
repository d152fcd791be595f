"""Finding audio files: those that a user points at, and those that a label file names."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pmam_plugin.audio.decoding import clip_id, find_files
from pmam_plugin.errors import InputError, some_of


def folded(name: str) -> str:
    """The same for names that differ only in letter case, spacing or how their accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


class Input(NamedTuple):
    path: Path
    name: str  # in tables
    id: str  # of its output files


def name_inputs(given: Iterable[Path]) -> list[Input]:
    """Each file once, under a name that no other has: its own, its path in its folder, or a longer one if need be."""
    names: dict[Path, str] = {}
    for path in given:
        files = (
            {file: file.relative_to(path).as_posix() for file in find_files(path)}
            if path.is_dir()
            else {path: path.name}
        )
        if not files:
            raise InputError(f"{path}: holds no audio files.")
        for file, name in files.items():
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


class AudioFolder:
    """Finds the file that a label means, even with its suffix left off or its letter case changed."""

    def __init__(self, path: Path, *, any_depth: bool = False) -> None:
        """With `any_depth`, a bare name may lie in any subfolder."""
        self.path, self.any_depth = path, any_depth

    @cached_property
    def files(self) -> list[Path]:
        return find_files(self.path)

    @cached_property
    def _by_path(self) -> dict[str, list[Path]]:
        return self._index(lambda file: file.relative_to(self.path).as_posix())

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        return self._index(lambda file: file.name)

    def _index(self, name_of: Callable[[Path], str]) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in self.files:
            for name in (name_of(file), clip_id(name_of(file))):
                index[folded(name)].append(file)
        return dict(index)

    def _fits(self, file: Path, name: str) -> bool:
        """Labels may give fewer folders than the file has, or more, as a path on another machine does; not others."""
        ours, theirs = folded(file.relative_to(self.path).as_posix()).split("/")[-2::-1], name.split("/")[-2::-1]
        return all(a == b for a, b in zip(ours, theirs, strict=False))

    def find(self, name: str, origin: object) -> Path | None:
        if not self.any_depth and (self.path / name).is_file():
            return self.path / name
        found = self._by_path.get(folded(name), [])
        if self.any_depth and not found:
            tail = folded(name.removeprefix("./"))
            found = [file for file in self._by_name.get(folded(PurePosixPath(name).name), []) if self._fits(file, tail)]
        if len(found) > 1:
            raise InputError(f"{origin}: '{name}' could be any of {some_of(sorted(found))}.")
        return next(iter(found), None)
