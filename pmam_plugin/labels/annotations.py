"""Label files from spreadsheets, Audacity, Raven and BirdNET, matched to their recordings."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import AUDIO_SUFFIXES, AudioFolder, clip_id, folded, list_folder, report_passed_over
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.labels.class_names import ClassNames, Meaning
from pmam_plugin.labels.desed import check_times, read_timed_row
from pmam_plugin.labels.events import Event, TimedLabels
from pmam_plugin.labels.formats import FORMATS_READ, LABEL_SUFFIXES, LabelFile, NotLabelsError, read_label_file
from pmam_plugin.labels.suggestions import MANIFEST, PAGE, SuggestionRound, round_of
from pmam_plugin.labels.tables import Row, naming_hint
from pmam_plugin.labels.tags import TagReader

NAME_ENDINGS = re.compile(
    r"(\.table\.\d+)?[._ -](selections|labels?|annotations?|audacity)$|\.birdnet\..*$", re.IGNORECASE
)
RECORDER_LOGS = re.compile(r"config|.*_summary|birdnet_analysis_params", re.IGNORECASE)
GPS_LOG = b"PPS_NUMBER"  # an AudioMoth's, which is named after its recording


@dataclass(frozen=True)
class _Claim:
    """The rows of one label file that are about one recording."""

    file: LabelFile
    recording: Path
    rows: list[Row]
    name: str = ""
    """As the rows give it, if they do."""

    @property
    def folder(self) -> str:
        return folded(PurePosixPath(self.name).parent.name)


@dataclass
class Annotations:
    """Labels by recording. One with a row or a file of its own, but no event, is known to have none."""

    audio: AudioFolder
    names: ClassNames = field(default_factory=ClassNames)
    columns: Mapping[str, str] = field(default_factory=dict)
    """Headers that the user gave for some columns."""
    as_tags: bool = False
    """Whether a table with no onset or offset is one of tags, whatever numbers it holds."""
    timed: dict[Path, TimedLabels] = field(init=False, default_factory=dict)
    tags: dict[Path, set[Meaning]] = field(init=False, default_factory=dict)
    missing: set[str] = field(init=False, default_factory=set)
    """Names in the labels that no recording has."""
    rounds: list[dict[Path, set[str]]] = field(init=False, default_factory=list)
    """The classes of each timed recording: in the ordinary labels, and then after each round of suggestions."""

    @property
    def events(self) -> dict[Path, list[Event]]:
        """Of the recordings that have timed labels."""
        return {recording: labels.events for recording, labels in self.timed.items()}

    def read(self, sources: Sequence[Path]) -> None:
        """Add the labels in those files and folders. One error names every bad file and row."""
        faults = Faults()
        claims: list[_Claim] = []
        suggested: dict[Path, list[_Claim]] = defaultdict(list)
        for source in sources:
            with faults.collecting():
                for file in self._label_files(source, faults):
                    with faults.collecting():
                        origin = round_of(file)
                        (suggested[origin] if origin else claims).extend(self._claims(file, faults))
        claims = self._without_namesakes(claims)
        # Timed labels first: their classes show which commas in tags belong to a name.
        for claim in claims:
            if claim.file.is_timed:
                with faults.collecting():
                    self._add_timed(claim, faults)
        self._end_round()
        for origin, of_round in suggested.items():
            with faults.collecting():
                self._add_suggested(SuggestionRound(origin), self._without_namesakes(of_round), faults)
        self._add_tags([claim for claim in claims if not claim.file.is_timed], faults)
        faults.raise_any()

    def _end_round(self) -> None:
        self.rounds.append({path: {event.label for event in events} for path, events in self.events.items()})

    def _add_suggested(self, suggestions: SuggestionRound, claims: Sequence[_Claim], faults: Faults) -> None:
        gone_through = {path for path, labels in self.timed.items() if not labels.annotated}
        for claim in claims:
            with faults.collecting():
                if not claim.file.is_timed:
                    raise InputError(f"{claim.file.path}: is among suggestions, but has no times. Keep it elsewhere.")
                if rows := suggestions.labels_in(claim.recording, list(map(_in_own_file, claim.rows)), faults):
                    self._add_timed(replace(claim, rows=rows), faults)
        for path in gone_through:  # one more stretch must not make the rest unjudged
            self.timed[path].annotated = []
        self._end_round()
        suggestions.report_unchecked()

    def _label_files(self, source: Path, faults: Faults) -> Iterator[LabelFile]:
        if not source.is_dir():
            yield read_label_file(source, faults, self.columns, as_tags=self.as_tags)
            return
        listing = list_folder(source, LABEL_SUFFIXES)
        passed_over = []
        for path in listing.files:
            with faults.collecting():
                if file := self._label_file_or_none(path, faults):
                    yield file
                else:
                    passed_over.append(path)
        unknown = [path for path in listing.others if path.name not in (MANIFEST, PAGE)]
        others = passed_over + [path for path in unknown if path.suffix.lower() not in AUDIO_SUFFIXES]
        if len(passed_over) == len(listing.files):
            held = f" It holds {some_of(path.name for path in others)}." if others else ""
            raise InputError(f"{source}: holds no label files.{held} {FORMATS_READ} {naming_hint('event_label')}")
        report_passed_over(source, others, "labels")

    def _label_file_or_none(self, path: Path, faults: Faults) -> LabelFile | None:
        """A folder also holds notes, and a recorder's settings and logs."""
        with path.open("rb") as file:
            is_log = RECORDER_LOGS.fullmatch(path.stem) or GPS_LOG in file.read(100)
        try:
            found = read_label_file(path, faults, self.columns, as_tags=self.as_tags)
        except InputError as error:
            if is_log or (isinstance(error, NotLabelsError) and not self._named_after(path)):
                return None
            raise
        return found if found.rows or self._named_after(path) else None

    def _claims(self, file: LabelFile, faults: Faults) -> list[_Claim]:
        if not file.rows or "filename" not in file.rows[0].cells:
            return [_Claim(file, self._own_recording(file), file.rows)]
        rows_by_name = defaultdict(list)
        for row in file.rows:
            rows_by_name[row.cells["filename"].replace("\\", "/")].append(row)
        for row in rows_by_name.pop("", []):
            faults.add(row.error("has no filename."))
        claims = []
        for name, rows in rows_by_name.items():
            with faults.collecting():
                if recording := self._recording_called(name, rows[0]):
                    claims.append(_Claim(file, recording, rows, name))
                else:
                    self.missing.add(name)
        _refuse_running_times(claims)
        return claims

    def _own_recording(self, file: LabelFile) -> Path:
        if recording := self._named_after(file.path):
            return recording
        lack = "has no filename column" if file.rows else "holds no labels"
        raise InputError(
            f"{file.path}: {lack}, and no recording in {self.audio.path} has its name. "
            "Name it after its recording, as in dawn.txt for dawn.wav."
        )

    def _named_after(self, path: Path) -> Path | None:
        """dawn.txt, dawn_labels.txt and Raven's dawn.Table.1.selections.txt all belong to dawn.wav."""
        for stem in (path.stem, NAME_ENDINGS.sub("", path.stem)):
            if found := self.audio.find(stem, path, path.absolute().parent.parts):
                return found
        return None

    def _recording_called(self, name: str, row: Row) -> Path | None:
        # Only a table of one recording's own says by its place which recording a bare name means.
        is_own = folded(clip_id(NAME_ENDINGS.sub("", row.path.stem))) == folded(clip_id(name))
        near = row.path.absolute().parent.parts
        try:
            found = self.audio.find(name, row.place, near if is_own else ())
        except InputError:
            found = self.audio.find(name, row.place, near)
        theirs = PureWindowsPath(name)
        if found is None and theirs.root and not self.audio.has_folder(theirs.parent.name):
            return self.audio.find(theirs.name, row.place, near)  # labelled on a machine with other folders
        return found

    def _without_namesakes(self, claims: list[_Claim]) -> list[_Claim]:
        """Labels for north/1.wav and south/1.wav must not both go to the only 1.wav that is here."""
        folders = defaultdict(set)
        for claim in claims:
            folders[claim.recording].add(claim.folder)
        kept = []
        name_in_file: dict[tuple[Path, Path], _Claim] = {}
        for claim in claims:
            own_folder = folded(claim.recording.absolute().parent.name)
            if claim.folder not in ("", own_folder) and own_folder in folders[claim.recording]:
                self.missing.add(claim.name)
                continue
            if claim.folder:
                other = name_in_file.setdefault((claim.file.path, claim.recording), claim)
                if other.folder != claim.folder:
                    raise InputError(f"{claim.file.path}: {claim.recording} could be '{other.name}' or '{claim.name}'.")
            kept.append(claim)
        return kept

    def _add_timed(self, claim: _Claim, faults: Faults) -> None:
        labels = self.timed.setdefault(claim.recording, TimedLabels())
        header = audio_header(claim.recording)
        for row in claim.rows:
            with faults.collecting():
                found = read_timed_row(_in_own_file(row), self.names)
                if (
                    row.has("end_file")
                    and PureWindowsPath(row.cells["end_file"]).name != PureWindowsPath(claim.name).name
                ):
                    self._add_rest(row, found.shifted(-header.duration))
                    found = found.ending_by(header.duration)
                elif claim.file.is_from_birdnet and not header.cut_off:  # its last window is padded
                    found = found.ending_by(header.duration)
                check_times(found, claim.recording, header, row.place)
                labels.extend(found)

    def _add_rest(self, row: Row, rest: TimedLabels) -> None:
        """The part of a Raven selection that runs on into the next file."""
        recording = self._recording_called(row.cells["end_file"].replace("\\", "/"), row)
        if recording:
            check_times(rest, recording, audio_header(recording), row.place)
            self.timed.setdefault(recording, TimedLabels()).extend(rest)

    def _add_tags(self, claims: Sequence[_Claim], faults: Faults) -> None:
        readers: dict[Path, TagReader] = {}
        for claim in claims:
            file = claim.file
            if file.table and file.path not in readers:
                readers[file.path] = TagReader(file.table, file.rows, self.names)
            tags = self.tags.setdefault(claim.recording, set())
            for row in claim.rows:
                with faults.collecting():
                    tags |= readers[file.path].tags(row)


def _in_own_file(row: Row) -> Row:
    """Raven's times run on across a sequence of files, and `File Offset` is the onset within one."""
    if not (row.has("file_offset") and row.has("onset")):
        return row
    onset = row.seconds("file_offset")
    times = {"onset": str(onset)}
    if "offset" in row.cells:
        times["offset"] = str(round(onset + row.seconds("offset") - row.seconds("onset"), 9))
    return replace(row, cells=row.cells | times)


def _refuse_running_times(claims: Sequence[_Claim]) -> None:
    """Without `File Offset`, a Raven table's times for a second file may count from the start of the first."""
    table = claims[0].file.table if len(claims) > 1 else None
    if not table or not table.is_from_raven or "file_offset" in table.columns:
        return
    starts = sorted(
        (row.seconds("onset"), claim.recording) for claim in claims for row in claim.rows if row.has("onset")
    )
    second_start = next((onset for onset, recording in starts if recording != starts[0][1]), None)
    if second_start is not None and second_start >= audio_header(starts[0][1]).duration:
        raise InputError(
            f"{table.path}: its times seem to run on from one file to the next. "
            "In Raven, add the measurement File Offset and save the table again."
        )
