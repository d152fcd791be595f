"""The baseline's `data:` block: where each split's files are, and how to take their labels."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.audio.identity import identify_all, recording_identity
from pmam_plugin.config.loading import read_yaml
from pmam_plugin.corpus.splits import FURTHER_TEST, SPLIT_KINDS, Labelling, kind_of
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.files import describing, read_versioned, replacing, write_text
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.columns import check_nameable

DATA_FILE_NAME = "data.yaml"
PROJECT_FORMAT = 1
PARTS = ".parts"  # beside a project's record; hidden, so that parts of recordings are never taken for more recordings
WRITTEN_IN = "written_in"  # the key for the folder that the file was in when its absolute paths were right
DEFAULT_CLIP_SECONDS = 10
SHORTEST_CLIP_SECONDS = 0.05
LONGEST_CLIP_SECONDS = 3600
_ENDINGS = ("folder_44k", "folder", "tsv", "dur")
_FURTHER_TEST_KEY = re.compile(rf"({FURTHER_TEST}\w+?)_(?:{'|'.join(_ENDINGS)})")
_UNUSED_STOCK_KEYS = {"fs", "net_subsample", "synth_maestro_train", "synth_maestro_train_44k", "synth_maestro_tsv"}


class DataOptions(BaseModel):
    """The keys of a `data:` block that hold for every split."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    audio_max_len: Annotated[int | float, Field(ge=SHORTEST_CLIP_SECONDS, le=LONGEST_CLIP_SECONDS)] | None = None
    """Seconds in a training clip."""
    channel: Annotated[int, Field(ge=1)] | None = None
    """The channel to use, counted from 1. By default they are mixed."""
    only_classes: list[str] = Field(default_factory=list)
    """The classes that are wanted, after merging. The labels of others are background."""
    merge_classes: dict[str, list[str]] = Field(default_factory=dict)
    """For each class that is made of several labels, those labels."""
    columns: dict[Annotated[str, AfterValidator(check_nameable)], str] = Field(default_factory=dict)
    """The headers of columns that are not recognised by themselves."""
    keep_case: bool = False
    """Whether labels that differ only in letter case, such as the syllables a and A, are different classes."""
    exclude: str | None = None
    """A file that lists clips to leave out of training."""
    project: str | None = None
    """The record of `pmam init`, by which recordings are found after they have moved."""
    times_are_true: bool = False
    """Whether the labels of time-expanded recordings are in true seconds, as those from `pmam init` are."""


def class_names(options: DataOptions, known: Sequence[str] | None = None) -> ClassNames:
    """Takes labels as those options say."""
    return ClassNames(known, wanted=options.only_classes, merged=options.merge_classes, keep_case=options.keep_case)


def read_options(given: Mapping[str, object], origin: object) -> DataOptions:
    """Check the options among `given`."""
    try:
        return DataOptions.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[-1]
        raise InputError(f"{origin}: {fault['loc'][0]} cannot take {fault['input']!r}. {fault['msg']}.") from error


@dataclass(frozen=True)
class Source:
    """Where one split's files are."""

    folder: Path
    labelling: Labelling
    labels: Path | None = None
    durations: Path | None = None


class ProjectFolder(AudioFolder):
    """Finds the recording that a name meant when `pmam init` wrote its `record`, wherever in the folder it is now."""

    def __init__(self, path: Path, record_file: Path, record: Mapping[str, Any]) -> None:
        super().__init__(path)
        self.data_folder = record_file.parent
        with describing(record_file):
            self.identities: dict[str, str] = dict(record["names"])
            self.edited: dict[str, str] = dict(record["edited"])

    def find(self, name: str, origin: object) -> Path | None:
        """None if that recording is gone, even if another has its name."""
        if name.startswith(f"{PARTS}/") and (self.data_folder / name).is_file():
            return self.data_folder / name
        if name not in self.identities:
            return super().find(name, origin)
        path = self.path / name
        try:
            if path.is_file() and self._identity(recording_identity(path)) == self.identities[name]:
                return path
        except InputError:
            return self._by_identity.get(self.identities[name], path)  # whose fault is then named
        return self._by_identity.get(self.identities[name])

    def _identity(self, found: str) -> str:
        return self.edited.get(found, found)

    @cached_property
    def _by_identity(self) -> dict[str, Path]:
        return {self._identity(found): path for path, found in identify_all(self.files)[0].items()}


class DataFile:
    """A YAML file with a `data:` block, whose keys have been checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_yaml(path)
        if not isinstance(content.get("data"), dict):
            raise InputError(f"{path}: has no 'data:' block.")
        self.block: dict[str, Any] = {str(key): value for key, value in content["data"].items()}
        self._check_keys()
        self.options = read_options(self.block, path)
        self.embeddings = self._embeddings_folder(content.get("pretrained"))

    @property
    def split_names(self) -> list[str]:
        """Every split that this file could name: those of the table, then its further test sets."""
        further = {match[1] for match in map(_FURTHER_TEST_KEY.fullmatch, self.block) if match}
        return [name for name, kind in SPLIT_KINDS.items() if kind.prefix] + sorted(further)

    def source(self, split: str) -> Source | None:
        """Where a split's files are, or None if the file does not name it."""
        kind = kind_of(split)
        prefix = kind.prefix
        original, resampled, labels, durations = (self.locate(f"{prefix}_{ending}") for ending in _ENDINGS)
        named = [folder for folder in (original, resampled) if folder]
        if not named and not labels:
            return None
        if not named:
            raise InputError(f"{self.path}: has {prefix}_tsv but no {prefix}_folder.")
        if kind.labelling != "none" and not labels:
            raise InputError(f"{self.path}: names the {split} folder but no {prefix}_tsv.")
        present = [folder for folder in named if folder.is_dir() and any(folder.iterdir())]
        if not present:
            raise InputError(
                f"{self.path}: the {split} audio is not in {' or '.join(map(str, named))}. "
                f"To do without this split, remove the {prefix}_* keys."
            )
        if durations and not durations.exists():  # the baseline writes this file itself, on its first run
            durations = None
        return Source(present[0], kind.labelling, labels, durations)

    def audio_folder(self, source: Source) -> AudioFolder:
        """Finds a split's files. Those in the tables of `pmam init` are found by their sound."""
        project = self.locate("project")
        if project and source.labels and source.labels.resolve().parent == project.resolve().parent:
            return ProjectFolder(source.folder, project, self._project)
        return AudioFolder(source.folder)

    @cached_property
    def _project(self) -> dict[str, Any]:
        return read_versioned(self.locate("project") or Path(), PROJECT_FORMAT)

    def locate(self, key: str) -> Path | None:
        """The path that a key gives, if the file has that key."""
        if not self.block.get(key):
            return None
        return self._place(Path(str(self.block[key])).expanduser(), key)

    def portable(self, folder: Path | None = None) -> dict[str, Any]:
        """The content of a data file that means the same wherever it is kept: every path in it is absolute.

        If `folder` is where it will be written, its paths also follow a move of that folder together with the data.
        """
        paths = {key: self.locate(key) for key in self.block if key in self._path_keys}
        content = {"data": self.block | {key: str(path.resolve()) for key, path in paths.items() if path}}
        content["data"].pop(WRITTEN_IN, None)
        if folder:
            content["data"][WRITTEN_IN] = str(folder.resolve())
        if self.embeddings:
            content["pretrained"] = {"extracted_embeddings_dir": str(self.embeddings.absolute())}
        return content

    @property
    def _path_keys(self) -> set[str]:
        return {
            "exclude",
            "project",
            *(f"{kind_of(split).prefix}_{ending}" for split in self.split_names for ending in _ENDINGS),
        }

    def _check_keys(self) -> None:
        known = self._path_keys | _UNUSED_STOCK_KEYS | DataOptions.model_fields.keys() | {WRITTEN_IN}
        if unknown := sorted(self.block.keys() - known):
            raise InputError(f"{self.path}: there is no key 'data.{unknown[0]}'. {suggestion(unknown[0], known)}")

    def _embeddings_folder(self, pretrained: object) -> Path | None:
        key = "extracted_embeddings_dir"
        if not isinstance(pretrained, dict) or not pretrained.get(key):
            return None
        return self._place(Path(pretrained[key], pretrained.get("model") or ""), key)

    def _place(self, given: Path, key: str) -> Path:
        """A relative path starts at this file or, as the baseline's do, at the working directory or the recipe."""
        if given.is_absolute() and self.block.get(WRITTEN_IN):
            moved = (self.path.resolve().parent / relative_path(given, Path(self.block[WRITTEN_IN]))).resolve()
            return moved if moved.exists() else given
        starts = [self.path.parent, Path()]
        if self.path.absolute().parent.name == "confs":
            starts.append(self.path.absolute().parent.parent)
        places = [start / given for start in starts]
        present = [place for place in places if place.exists()]
        if others := [place for place in present if not place.samefile(present[0])]:
            raise InputError(
                f"{self.path}: {key} could be {present[0].resolve()} or {others[0].resolve()}. Write it in full."
            )
        with_parent = [place for place in places if place.parent.exists()]
        return (present or with_parent or places)[0]


def relative_path(path: Path, start: Path) -> Path:
    """The way from the folder `start` to `path`, or `path` in full if it is on another Windows drive."""
    try:
        return Path(os.path.relpath(path, start))
    except ValueError:
        return path


def split_keys(sources: Mapping[str, Source]) -> dict[str, str]:
    """The keys of a `data:` block that name those splits."""
    keys: dict[str, str] = {}
    for split, source in sources.items():
        paths = {"folder": source.folder, "tsv": source.labels, "dur": source.durations}
        keys |= {f"{kind_of(split).prefix}_{ending}": path.as_posix() for ending, path in paths.items() if path}
    return keys


def write_data_file(folder: Path, sources: Mapping[str, Source], options: DataOptions | None = None) -> Path:
    """Write `folder`/data.yaml for those splits, whose paths are absolute or start at `folder`."""
    block = (options.model_dump(mode="json", exclude_defaults=True) if options else {}) | split_keys(sources)
    write_text(folder / DATA_FILE_NAME, yaml.safe_dump({"data": block}, sort_keys=False, allow_unicode=True))
    return folder / DATA_FILE_NAME


@contextmanager
def corpus_folder(out: Path) -> Iterator[Path]:
    """Yield a draft folder, whose content is in the folder `out` if the block succeeds."""
    if not out.exists():
        with replacing(out.resolve()) as draft:
            draft.mkdir()
            yield draft
        return
    # It may be the working directory or a mount point, so it is filled and not replaced.
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=out.resolve()) as name:
        yield Path(name)
        for path in sorted(Path(name).iterdir(), key=lambda path: path.name == DATA_FILE_NAME):
            path.replace(out / path.name)
