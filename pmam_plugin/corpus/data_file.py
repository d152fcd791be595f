"""The baseline's `data:` block: where each split's files are, and how to take their labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pmam_plugin.config.loading import read_yaml
from pmam_plugin.corpus.roles import FURTHER_TEST, SPLIT_KINDS, TRAINING_SPLITS, Labelling, kind_of  # noqa: F401
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.files import write_text

SPLITS = {name: (kind.prefix, kind.labelling) for name, kind in SPLIT_KINDS.items() if kind.prefix}
DATA_FILE_NAME = "data.yaml"
DEFAULT_CLIP_SECONDS = 10
SHORTEST_CLIP_SECONDS = 0.05
_ENDINGS = ("folder_44k", "folder", "tsv", "dur")
_FURTHER_TEST_KEY = re.compile(rf"({FURTHER_TEST}\w+?)_(?:{'|'.join(_ENDINGS)})")
_UNUSED_STOCK_KEYS = {"fs", "net_subsample", "synth_maestro_train", "synth_maestro_train_44k", "synth_maestro_tsv"}


class DataOptions(BaseModel):
    """The keys of a `data:` block that hold for every split."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    audio_max_len: Annotated[int | float, Field(ge=SHORTEST_CLIP_SECONDS)] | None = None
    """Seconds in a training clip."""
    channel: Annotated[int, Field(ge=1)] | None = None
    """The channel to hear, counted from 1. By default they are mixed."""


@dataclass(frozen=True)
class Source:
    """Where one split's files are."""

    folder: Path
    labelling: Labelling
    labels: Path | None = None
    durations: Path | None = None


class DataFile:
    """A YAML file with a `data:` block, whose keys have been checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_yaml(path)
        if not isinstance(content.get("data"), dict):
            raise InputError(f"{path}: has no 'data:' block.")
        self.block: dict[str, Any] = {str(key): value for key, value in content["data"].items()}
        self._check_keys()
        self.options = self._read_options()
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

    def locate(self, key: str) -> Path | None:
        """The path that a key gives, if the file has that key."""
        if not self.block.get(key):
            return None
        return self._place(Path(str(self.block[key])).expanduser(), key)

    def _check_keys(self) -> None:
        paths = {f"{kind_of(split).prefix}_{ending}" for split in self.split_names for ending in _ENDINGS}
        known = paths | _UNUSED_STOCK_KEYS | DataOptions.model_fields.keys()
        if unknown := sorted(self.block.keys() - known):
            raise InputError(f"{self.path}: there is no key 'data.{unknown[0]}'. {suggestion(unknown[0], known)}")

    def _read_options(self) -> DataOptions:
        try:
            return DataOptions.model_validate(self.block)
        except ValidationError as error:
            fault = error.errors()[-1]
            raise InputError(f"{self.path}: data.{fault['loc'][0]} is {fault['input']!r}. {fault['msg']}.") from error

    def _embeddings_folder(self, pretrained: object) -> Path | None:
        key = "extracted_embeddings_dir"
        if not isinstance(pretrained, dict) or not pretrained.get(key):
            return None
        return self._place(Path(pretrained[key], pretrained.get("model") or ""), key)

    def _place(self, given: Path, key: str) -> Path:
        """A relative path starts at this file or, as in the baseline's configs, at the working directory."""
        beside = self.path.parent / given
        if beside.exists() and given.exists() and not beside.samefile(given):
            raise InputError(f"{self.path}: {key} could be {beside.resolve()} or {given.resolve()}. Write it in full.")
        return given if given.exists() else beside


def write_data_file(folder: Path, sources: Mapping[str, Source], options: DataOptions | None = None) -> Path:
    """Write `folder`/data.yaml for those splits, whose paths are absolute or start at `folder`."""
    block = options.model_dump(mode="json", exclude_defaults=True) if options else {}
    for split, source in sources.items():
        paths = {"folder": source.folder, "tsv": source.labels, "dur": source.durations}
        block |= {f"{kind_of(split).prefix}_{ending}": path.as_posix() for ending, path in paths.items() if path}
    write_text(folder / DATA_FILE_NAME, yaml.safe_dump({"data": block}, sort_keys=False, allow_unicode=True))
    return folder / DATA_FILE_NAME
