"""The label files in the folders that a user gives, and the names that they have for their recordings."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pmam_plugin.audio.finding import AUDIO_SUFFIXES, clip_id, folded, list_folder, report_passed_over
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.files import fingerprint
from pmam_plugin.labels.formats import FORMATS_READ, LABEL_SUFFIXES, LabelFile, Layout, NotLabelsError, read_label_file
from pmam_plugin.labels.matching import Catalogue
from pmam_plugin.labels.suggestions import MANIFEST, PAGE, SuggestionRound
from pmam_plugin.labels.tables import Row, naming_hint

NAME_ENDINGS = re.compile(
    r"(\.table\.\d+)?[._ -](selections|labels?|annotations?|audacity)$|\.birdnet\..*$", re.IGNORECASE
)
RECORDER_LOGS = re.compile(r"config|.*_summary|birdnet_analysis_params", re.IGNORECASE)
PROJECT_FILE = "project.json"
GPS_LOG = b"PPS_NUMBER"  # an AudioMoth's, which is named after its recording


@dataclass(frozen=True)
class Mention:
    """The rows of one label file that have one name for their recording."""

    file: LabelFile
    name: str
    """With forward slashes. That of a recording's own label file has the folders that lead to the file."""
    rows: list[Row]
    has_foreign_folders: bool = False
    """Whether the name's folders seem to be only where another machine kept the recording."""

    @property
    def origin(self) -> object:
        """What to blame."""
        return self.rows[0].place if self.rows else self.file.path

    @property
    def digest(self) -> str:
        """The same for the same labels, and empty if there are no rows."""
        columns = ("onset", "offset", "duration", "event_label")
        cells = sorted([row.cells.get(column, "") for column in columns] for row in self.rows)
        return fingerprint(cells) if cells else ""


class LabelFiles:
    """Reads the label files about a catalogue's recordings. Those that are bad go to `faults`."""

    def __init__(self, catalogue: Catalogue, faults: Faults, *, takes_onsets: bool) -> None:
        self.catalogue = catalogue
        self.faults = faults
        self.takes_onsets = takes_onsets
        self._rounds: dict[Path, SuggestionRound] = {}

    def round_of(self, path: Path) -> SuggestionRound | None:
        """The round of suggestions in whose folder a file lies."""
        folder = next((folder for folder in path.parents if (folder / MANIFEST).is_file()), None)
        if folder and folder not in self._rounds:
            self._rounds[folder] = SuggestionRound(folder)
        return self._rounds[folder] if folder else None

    def files_in(self, source: Path, layout: Layout) -> Iterator[LabelFile]:
        """A file, or those in a folder at any depth."""
        if not source.is_dir():
            yield self._read(source, layout)
            return
        listing = list_folder(source, LABEL_SUFFIXES)
        # The tables of a data folder inside it were made from the labels, and are none.
        data_folders = [path.parent for path in listing.others if path.name == PROJECT_FILE and path.parent != source]
        passed_over = []
        for path in (path for path in listing.files if not any(map(path.is_relative_to, data_folders))):
            with self.faults.collecting():
                if file := self._labels_or_none(path, layout):
                    yield file
                else:
                    passed_over.append(path)
        unknown = [path for path in listing.others if path.name not in (MANIFEST, PAGE)]
        others = passed_over + [path for path in unknown if path.suffix.lower() not in AUDIO_SUFFIXES]
        if len(passed_over) == len(listing.files):
            held = f" It holds {some_of(path.name for path in others)}." if others else ""
            raise InputError(f"{source}: holds no label files.{held} {FORMATS_READ} {naming_hint('event_label')}")
        report_passed_over(source, others, "labels")

    def mentions(self, file: LabelFile, source: Path) -> list[Mention]:
        """A file's rows by recording. `source` is the file or the folder that the user gave."""
        own_round = self.round_of(file.path)
        place = PurePosixPath(*file.path.relative_to(own_round.folder if own_round else source).parent.parts)
        if not file.names_recordings:
            if name := self._named_after(file.path):
                return [Mention(file, str(place / name), file.rows)]
            lack = "has no filename column" if file.rows else "holds no labels"
            raise InputError(
                f"{file.path}: {lack}, and no recording in {self.catalogue.audio.path} has its name. "
                "Name it after its recording, as in dawn.txt for dawn.wav."
            )
        rows_by_name = defaultdict(list)
        for row in file.rows:
            rows_by_name[row.cells["filename"].replace("\\", "/")].append(row)
        for row in rows_by_name.pop("", []):
            self.faults.add(row.error("has no filename."))
        own_name = folded(clip_id(NAME_ENDINGS.sub("", file.path.stem)))
        are_foreign = not any(map(self.catalogue.knows_folders_of, rows_by_name))
        return [
            Mention(file, str(place / name), rows)
            if folded(clip_id(name)) == own_name
            else Mention(file, name, rows, are_foreign)
            for name, rows in rows_by_name.items()
        ]

    def _read(self, path: Path, layout: Layout) -> LabelFile:
        if self.round_of(path):  # we wrote it, so only a column of classes that was added can need naming
            layout = Layout({key: header for key, header in layout.headers.items() if key == "event_label"})
        return read_label_file(path, self.faults, layout, takes_onsets=self.takes_onsets)

    def _labels_or_none(self, path: Path, layout: Layout) -> LabelFile | None:
        """A folder also holds notes, and a recorder's settings and logs."""
        with path.open("rb") as file:
            is_log = RECORDER_LOGS.fullmatch(path.stem) or GPS_LOG in file.read(100)
        try:
            found = self._read(path, layout)
        except InputError as error:
            if is_log or (isinstance(error, NotLabelsError) and not self._named_after(path)):
                return None
            raise
        return found if found.rows or self._named_after(path) else None

    def _named_after(self, path: Path) -> str | None:
        """dawn.txt, dawn_labels.txt and Raven's dawn.Table.1.selections.txt are all named after dawn.wav."""
        own_round = self.round_of(path)
        indexes = [self.catalogue.index, *([own_round.index] if own_round else [])]
        stems = (path.stem, NAME_ENDINGS.sub("", path.stem))
        return next((stem for stem in stems if any(index.namesakes(stem) for index in indexes)), None)
