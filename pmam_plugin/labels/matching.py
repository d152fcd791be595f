"""Which recording a name in a label file means."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from pmam_plugin.audio.finding import AudioFolder, clip_id, folded
from pmam_plugin.audio.identity import identify_all
from pmam_plugin.errors import InputError, some_of

LABEL_FOLDERS = {"labels", "annotations", "selections", "audacity", "raven"}  # which say nothing of a recording


def folders_of(name: str) -> list[str]:
    """The folders in a path with forward slashes that could tell recordings apart, the innermost last."""
    return [folder for folder in folded(name).split("/")[:-1] if folder not in {"", ".", *LABEL_FOLDERS}]


class NameIndex:
    """Finds recordings' paths by a name that may lack their suffix, or have fewer folders or more."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        self._by_path = defaultdict(list)
        self.folders: set[str] = set()
        for path in paths:
            self._by_stem[_stem(path)].append(path)
            self._by_path[folded(clip_id(path))].append(path)
            self.folders.update(folders_of(path))

    def namesakes(self, name: str) -> list[str]:
        """The paths with that file name, in whichever folder."""
        return self._by_stem.get(_stem(name), [])

    def best(self, name: str, near: Sequence[str] = (), *, is_complete: bool = False) -> list[str]:
        """The paths that fit best. None fits if it and the name each have a folder that the other lacks.

        Args:
            name: With forward slashes.
            near: The label file's own folders, which decide between paths that fit.
            is_complete: Whether the name starts at the audio folder, so that it cannot have folders to spare.
        """
        theirs = set(folders_of(name))
        by_fit = defaultdict(list)
        # A season may have thousands of namesakes, so a whole path is looked up first.
        exact = self._by_path.get(folded(clip_id(name))) if theirs or is_complete else None
        for path in exact or self.namesakes(name):
            ours = set(folders_of(path))
            if theirs <= ours or (ours <= theirs and not is_complete):
                is_spelled_out = folded(f"/{name}").endswith((folded(f"/{path}"), folded(f"/{clip_id(path)}")))
                has_same_suffix = folded(PurePosixPath(path).name) == folded(PurePosixPath(name).name)
                fit = (len(ours & theirs), len(ours.intersection(near)), is_spelled_out, has_same_suffix)
                by_fit[fit].append(path)
        return by_fit[max(by_fit)] if by_fit else []


def _stem(name: str) -> str:
    return folded(clip_id(PurePosixPath(name).name))


class Catalogue:
    """A folder's recordings by their identities, under their present names and those that they had before.

    Args:
        audio: The folder.
        former: Identities by the names that they were known under.
        edited: For a file that was edited or encoded anew, the identity that it had before.
    """

    def __init__(self, audio: AudioFolder, former: Mapping[str, str], edited: Mapping[str, str]) -> None:
        self.audio = audio
        self.edited = edited
        identities, self.unreadable = identify_all(audio.files)
        self.present = {audio.name_of(path): edited.get(found, found) for path, found in identities.items()}
        self.identities = {**former, **self.present}
        self.paths = {self.present[name]: audio.path / name for name in sorted(self.present, reverse=True)}
        """One file of each recording that is there."""
        self.index = NameIndex({*self.identities, *map(audio.name_of, self.unreadable)})
        self.root = f"{folded(audio.path.resolve().as_posix())}/"
        """What a name begins with if it is a path into this very folder."""

    def prefer(self, name: str) -> None:
        """Take the file of that name, if there is one, before the other copies of its recording."""
        if name in self.present:
            self.paths[self.present[name]] = self.audio.path / name

    def knows_folders_of(self, name: str) -> bool:
        """Whether a name's folders seem to be the audio's, and not just where another machine kept it."""
        return folded(name).startswith(self.root) or not self.index.folders.isdisjoint(folders_of(name))

    def find(self, name: str, origin: object, near: Sequence[str] = ()) -> str | None:
        """The identity of the recording that `name` means, which may be gone. `origin` is blamed if several fit."""
        inside = folded(name).removeprefix(self.root)
        names = self.index.best(inside, near, is_complete=inside != folded(name))
        if len(set(map(clip_id, names))) == 1:  # a former name has passed to a file with another suffix
            names = [found for found in names if found in self.present] or names
        if len({self.identities.get(found, found) for found in names}) > 1:
            raise InputError(f"{origin}: '{name}' could be any of {some_of(sorted(names))}.")
        if not names:
            return None
        if names[0] not in self.identities:
            raise self.unreadable[Path(self.audio.path, names[0])]
        self.prefer(min(names))
        return self.identities[names[0]]
