"""The tables that an earlier `pmam init` wrote into a folder, which more labels bring up to date."""

import shutil
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, DataFile, DataOptions
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import content_fingerprint, fingerprint, replacing, require_empty
from pmam_plugin.labels.desed import read_list, read_timed
from pmam_plugin.labels.events import Stretch, TimedLabels
from pmam_plugin.labels.suggestions import has_middle_in
from pmam_plugin.prepare.split import Assignment

SPLITS = ("strong", "weak", "unlabeled", "synth_val", "test")
SPARE = "spare"
FILES = (DATA_FILE_NAME, *(f"{name}.tsv" for name in (*SPLITS, SPARE)))


@dataclass
class Earlier:
    """Everything is empty for a new folder. Recordings that are gone since do not count."""

    options: DataOptions = field(default_factory=DataOptions)
    assignments: dict[Path, Assignment] = field(default_factory=dict)
    labelled: dict[Path, list[Stretch]] = field(default_factory=dict)
    """The recordings with any labels, each with its annotated stretches."""
    decoded: set[Path] = field(default_factory=set)
    """The recordings that were found to be sound, and have not changed since. Decoding a season again takes long."""

    @classmethod
    def read(cls, out: Path, audio: AudioFolder) -> "Earlier":
        """Refuse a folder that holds anything but the tables of these recordings."""
        if not (out / DATA_FILE_NAME).is_file():
            require_empty(out)
            return cls()
        data = DataFile(out / DATA_FILE_NAME)
        earlier = cls(data.options)
        paths = {audio.name_of(path): path for path in audio.files}
        for name in [*_own_splits(data, audio), SPARE]:
            table = out / f"{name}.tsv"
            listed = [paths[filename] for filename in read_list(table) if filename in paths] if table.exists() else []
            earlier.assignments |= dict.fromkeys(listed, "spare" if name == SPARE else kind_of(name).role)
            earlier.decoded |= {path for path in listed if path.stat().st_ctime_ns < table.stat().st_mtime_ns}
            if name == "weak":
                earlier.labelled |= {path: [] for path in listed}
            elif name not in ("unlabeled", SPARE):
                timed = read_timed(table).items()
                earlier.labelled |= {paths[file]: labels.annotated for file, labels in timed if file in paths}
        return earlier

    def check_nothing_lost(self, timed: Mapping[Path, TimedLabels], tagged: Set[Path], out: Path) -> None:
        """Refuse labels that lack some of the earlier ones, as a file or a folder was probably left off."""
        lost = []
        for path, stretches in self.labelled.items():
            if path not in timed:
                is_kept = path in tagged and self.assignments[path] == "training"
            else:
                annotated = timed[path].annotated
                is_kept = not annotated or all(has_middle_in(stretch, annotated) for stretch in stretches)
            if not is_kept:
                lost.append(path.name)
        if lost:
            raise InputError(
                f"{out}: has labels for {some_of(lost)} that the given files lack. Give all label files, the earlier "
                "ones too, or choose a new folder."
            )


def keep_a_copy(out: Path) -> None:
    """Copy the files that are about to be replaced to `earlier/`, as someone may have edited them."""
    files = [out / name for name in FILES if (out / name).exists()]
    if not files:
        return
    with replacing(out / "earlier" / fingerprint(*map(content_fingerprint, files))[:10]) as draft:
        draft.mkdir()
        for file in files:
            shutil.copy2(file, draft)


def _own_splits(data: DataFile, audio: AudioFolder) -> list[str]:
    sources = {name: source for name in data.split_names if (source := data.source(name))}
    for name, source in sources.items():
        table = data.path.with_name(f"{name}.tsv")
        has_own_table = source.labels is not None and source.labels.resolve() == table.resolve()
        if not (name in SPLITS and has_own_table and source.folder.samefile(audio.path)):
            raise InputError(
                f"{data.path}: its {name} split is not one that `pmam init` made of {audio.path}. Choose a new folder."
            )
    return list(sources)
