"""The marks in the files that `pmam suggest` writes, and what of such a file counts as labels."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.audio.finding import folded
from pmam_plugin.errors import Faults, InputError
from pmam_plugin.labels.class_names import Mark
from pmam_plugin.labels.desed import read_times
from pmam_plugin.labels.events import SHORTEST_STRETCH, Stretch
from pmam_plugin.labels.formats import LabelFile
from pmam_plugin.labels.tables import Row

log = logging.getLogger(__name__)

UNCHECKED = "Unchecked"  # a suggested stretch, until someone renames it to Annotated
SUGGESTED = " (suggested)"  # follows the class of a detection
MANIFEST = "suggestions.json"
PAGE = "listen.html"
MANIFEST_FORMAT = 1
RENAMING = f"Once a stretch is done, rename its {UNCHECKED} to {Mark.ANNOTATED.value}. Until then, delete this label."
_RecordingStretch = tuple[Path, Stretch]


class _Verdict(NamedTuple):
    """What one file says about one stretch."""

    file: Path
    labels: set[tuple[Stretch, str]]


def round_of(file: LabelFile) -> Path | None:
    """The folder of suggestions that a file lies in, or the file itself if it was taken out. None for other labels."""
    for folder in file.path.absolute().parents:
        if (folder / MANIFEST).is_file() and (folder / PAGE).is_file():
            return folder
    words = (row.cells.get(column, "") for row in file.rows for column in ("event_label", "annotation"))
    return file.path if file.is_timed and any(_is(UNCHECKED, word) or _is_suggested(word) for word in words) else None


@dataclass
class SuggestionRound:
    """One set of suggestions. Raven's table and Audacity's files both hold it, and either may be corrected."""

    origin: Path
    _unchecked: set[_RecordingStretch] = field(init=False, default_factory=set)
    _checked: dict[_RecordingStretch, _Verdict] = field(init=False, default_factory=dict)

    def labels_in(self, recording: Path, rows: Sequence[Row], faults: Faults) -> list[Row]:
        """Of one file's rows about a recording, the annotated stretches and the labels that count, without marks.

        A detection counts only inside a stretch that the same file calls Annotated. A label of someone's own where
        nothing is annotated goes to `faults`, as they may have forgotten to rename the stretch.
        """
        rows = [row for row in rows if row.has("onset")]
        annotated = [read_times(row) for row in rows if _is(Mark.ANNOTATED.value, row.cells["event_label"])]
        unchecked = [read_times(row) for row in rows if _is(UNCHECKED, row.cells["event_label"])]
        counted = []
        for row in rows:
            label = row.cells["event_label"]
            if _is(UNCHECKED, label):
                continue
            if _is_suggested(label):
                if has_middle_in(read_times(row), annotated):
                    counted.append(replace(row, cells=row.cells | {"event_label": label[: -len(SUGGESTED)]}))
            elif _touches(row, annotated) or (annotated and not _touches(row, unchecked)):
                counted.append(row)
            else:
                faults.add(row.error(f"'{label}' is in no stretch called {Mark.ANNOTATED.value}. {RENAMING}"))
        self._unchecked |= {(recording, _rounded(stretch)) for stretch in unchecked}
        for stretch in annotated:
            with faults.collecting():
                self._note_checked(recording, stretch, [row for row in counted if _touches(row, [stretch])])
        return counted

    def report_unchecked(self) -> None:
        """Warn of the stretches that no file calls Annotated."""
        checked = defaultdict(list)
        for recording, stretch in self._checked:
            checked[recording].append(stretch)
        left = sum(not has_middle_in(stretch, checked[recording]) for recording, stretch in self._unchecked)
        if left:
            log.warning("%s: %d stretches are still %s, so nothing in them is used.", self.origin, left, UNCHECKED)

    def _note_checked(self, recording: Path, stretch: Stretch, rows: Sequence[Row]) -> None:
        if not rows:
            return
        verdict = _Verdict(
            rows[0].path, {(_rounded(read_times(row)), folded(row.cells["event_label"])) for row in rows}
        )
        other = self._checked.setdefault((recording, _rounded(stretch)), verdict)
        if other.labels != verdict.labels:
            raise InputError(
                f"{verdict.file} and {other.file} give different labels for {recording.name} from {stretch[0]:g} s. "
                f"Keep that stretch {Mark.ANNOTATED.value} in only one."
            )


def has_middle_in(stretch: Stretch, others: Sequence[Stretch]) -> bool:
    """Unlike an edge, the middle does not slip into a neighbour when a program rounds the times."""
    middle = sum(stretch) / 2
    return any(onset <= middle <= offset for onset, offset in others)


def _is(mark: str, label: str) -> bool:
    return folded(label) == folded(mark)


def _is_suggested(label: str) -> bool:
    return folded(label).endswith(SUGGESTED)


def _touches(row: Row, stretches: Sequence[Stretch]) -> bool:
    first, last = read_times(row)
    return any(first < offset - SHORTEST_STRETCH and last > onset + SHORTEST_STRETCH for onset, offset in stretches)


def _rounded(stretch: Stretch) -> Stretch:
    return round(stretch[0], 3), round(stretch[1], 3)
