"""What a data folder remembers between calls of `pmam init`: its options, its recordings and their labels."""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, PROJECT_FORMAT, DataFile, relative_path
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.files import describing, fingerprint, read_text, read_versioned, write_text
from pmam_plugin.labels.claims import Claim, Label
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.desed import TIME_COLUMNS, read_event, read_filename, read_list, read_weak
from pmam_plugin.labels.formats import Layout
from pmam_plugin.labels.matching import Catalogue
from pmam_plugin.labels.sources import PROJECT_FILE
from pmam_plugin.labels.tables import open_table
from pmam_plugin.prepare.split import Assignment

log = logging.getLogger(__name__)

SPLITS = ("strong", "weak", "unlabeled", "synth_val", "test")
SPARE = "spare"
TABLES = {name: f"{name}.tsv" for name in (*SPLITS, SPARE)}
EARLIER = "earlier"


class ProjectOptions(BaseModel):
    """Those of `initialise` that hold until they are given again."""

    validation: float = 0.15
    test: float = 0.15
    group: str = ""
    seed: int = 0
    point_seconds: float | None = None
    only_classes: list[str] = Field(default_factory=list)
    merge_classes: dict[str, list[str]] = Field(default_factory=dict)
    keep_case: bool = False
    looked_for: list[str] = Field(default_factory=list)


class KnownRecording(BaseModel):
    """A recording that is or was in the folder."""

    name: str
    """Its path in the folder, as the tables give it."""
    group: str | None = None
    """What `--group` matched in its path when it was first seen."""
    cuts: list[float] = Field(default_factory=list)
    """If it is shared out between the splits, the edges of its parts in seconds."""


class Project(BaseModel):
    """The content of project.json. Paths are absolute here, and start at the data folder there."""

    format: int = PROJECT_FORMAT
    audio: Path | None = None
    options: ProjectOptions = Field(default_factory=ProjectOptions)
    sources: dict[Path, Layout] = Field(default_factory=dict)
    """The label files and folders, in the order in which they were given."""
    labels: list[str] = Field(default_factory=list)
    """Every label's text, in the order of first use."""
    digests: list[str] = Field(default_factory=list)
    """Of the files that were written lately, to tell them from those that someone has changed."""
    recordings: dict[str, KnownRecording] = Field(default_factory=dict)
    """By identity."""
    assignments: dict[str, Assignment] = Field(default_factory=dict)
    """By the identity of a recording or of a part."""
    names: dict[str, str] = Field(default_factory=dict)
    """The identity that each path in the audio folder had last."""
    edited: dict[str, str] = Field(default_factory=dict)
    """The earlier identities of files that were edited or encoded anew."""
    claims: list[Claim] = Field(default_factory=list)

    @classmethod
    def load(cls, out: Path) -> "Project":
        """That of a data folder, or an empty one."""
        path = out / PROJECT_FILE
        if not path.exists():
            return cls()
        with describing(path):
            project = cls.model_validate(read_versioned(path, PROJECT_FORMAT))
        start = out.resolve()
        # Windows writes backslashes, and the folder may have been copied from there.
        return project._with_paths(lambda stored: Path(os.path.normpath(start / str(stored).replace("\\", "/"))))

    def save(self, out: Path) -> None:
        """Write it whole or not at all."""
        start = out.resolve()
        stored = self._with_paths(lambda path: relative_path(path, start))
        write_text(out / PROJECT_FILE, stored.model_dump_json())

    def _with_paths(self, change: Callable[[Path], Path]) -> "Project":
        files = {file: change(file) for file in {claim.file for claim in self.claims}}
        changed: dict[str, Any] = {
            "audio": self.audio and change(self.audio),
            "sources": {change(path): layout for path, layout in self.sources.items()},
            "claims": [replace(claim, file=files[claim.file]) for claim in self.claims],
        }
        return self.model_copy(update=changed)

    def is_own(self, path: Path) -> bool:
        """Whether a file is as we wrote it."""
        return fingerprint(read_text(path)) in self.digests

    def adopt_tables(self, out: Path, catalogue: Catalogue) -> None:
        """Take over the splits and the labels of a data folder that has tables, but no project.json."""
        data = DataFile(out / DATA_FILE_NAME)
        for split in data.split_names:
            table = data.locate(f"{kind_of(split).prefix}_tsv")
            is_own = split in SPLITS and table and table.resolve() == (out / TABLES[split]).resolve()
            if not is_own and (table or data.locate(f"{kind_of(split).prefix}_folder")):
                raise InputError(f"{data.path}: `pmam init` did not make its {split} split. Choose a new folder.")
        tables = {split: out / name for split, name in TABLES.items() if (out / name).exists()}
        for split, table in tables.items():
            listed = read_list(table)
            present = {name: found for name in listed if (found := catalogue.find(catalogue.root + name, table))}
            if gone := [name for name in listed if name not in present]:
                log.warning("%s: lists recordings that are gone, and cannot be followed: %s.", table, some_of(gone))
            self.assignments |= dict.fromkeys(present.values(), "spare" if split == SPARE else kind_of(split).role)
            copy = copy_of(table).resolve()
            for name, labels in _labels_in(table, split).items():
                if name in present:
                    slowed = 1 if data.options.project else audio_header(catalogue.paths[present[name]]).time_expansion
                    labels = [one._replace(onset=one.onset / slowed, offset=one.offset / slowed) for one in labels]
                    self.claims.append(Claim(copy, name, present[name], is_timed=split != "weak", labels=labels))
        if not self.assignments:
            raise InputError(
                f"{data.path}: is about other recordings than {catalogue.audio.path}. Choose a new folder."
            )
        self.labels = list(dict.fromkeys(label.text for claim in self.claims for label in claim.labels))
        for claim in self.claims:
            claim.labels_known = len(self.labels)


def _labels_in(table: Path, split: str) -> dict[str, list[Label]]:
    names = ClassNames(keep_case=True)
    if split == "weak":
        tags = read_weak(table, names).items()
        return {name: [Label(0, 0, str(tag)) for tag in found] for name, found in tags}
    labels: dict[str, list[Label]] = {}
    if split not in ("unlabeled", SPARE):
        faults = Faults()
        for row in open_table(table, ["filename", "event_label"], [*TIME_COLUMNS, "confidence"]).rows(faults):
            event = read_event(row, names)
            labels.setdefault(read_filename(row), []).extend([Label(*event, row.line)] if event else [])
        faults.raise_any()
    return labels


def copy_of(path: Path) -> Path:
    """Where a file of the data folder is kept when it is replaced, if we did not write it as it is."""
    return path.parent / EARLIER / fingerprint(read_text(path))[:10] / path.name


def keep_a_copy(path: Path) -> None:
    """At `copy_of(path)`."""
    copy_of(path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(path, copy_of(path))
