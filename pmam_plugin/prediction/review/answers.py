"""The answers of a review, which a folder of results keeps, and the tables that are made from them."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.scores import TIME_DECIMALS
from pmam_plugin.files import read_versioned, write_json
from pmam_plugin.labels.class_names import Mark
from pmam_plugin.labels.desed import STRONG_COLUMNS
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.tables import read_table, write_table
from pmam_plugin.prediction.batch.folder import ResultsFolder
from pmam_plugin.prediction.batch.formats import CONFIDENCE_DECIMALS
from pmam_plugin.prediction.batch.journal import Entry
from pmam_plugin.prediction.review.precision import BOUT, Calibration

log = logging.getLogger(__name__)

PRECISION, LABELS = "precision.tsv", "reviewed_labels.tsv"
RECORD, RECORD_FORMAT = "answers.json", 1
YES, NO, UNSURE = ANSWERS = ("yes", "no", "unsure")


class Detection(NamedTuple):
    """An event in a recording."""

    entry: Entry
    event: Event

    @property
    def key(self) -> str:
        """Its name in tables of answers, which outlasts the recording's."""
        onset, offset, label, _ = self.event
        return f"{self.entry.identity[:12]} {onset:.3f} {offset:.3f} {label}"

    @property
    def confidence(self) -> float:
        """As the tables give it."""
        return round(self.event.confidence, CONFIDENCE_DECIMALS)


class ClassPrecision(NamedTuple):
    """A row of precision.tsv. `low` and `high` bound a 95 % interval, and `kept` is what reaches the threshold."""

    event_label: str
    detections: int
    yes: int
    no: int
    unsure: int
    precision: float | None = None
    low: float | None = None
    high: float | None = None
    threshold: float | None = None
    kept: int | None = None
    kept_precision: float | None = None
    kept_low: float | None = None
    kept_high: float | None = None

    def cells(self) -> list[object]:
        """For the terminal."""
        if self.precision is None:
            return [*self[:5], "-", "-", "-"]
        precision = f"{self.precision:.2f} ({self.low:.2f} to {self.high:.2f})"
        return [*self[:5], precision, *([self.threshold, self.kept] if self.kept else ["cannot be had", "-"])]


def detections_by_class(entries: Sequence[Entry], classes: Sequence[str]) -> dict[str, list[Detection]]:
    """All the events of those classes."""
    by_class: dict[str, list[Detection]] = {name: [] for name in classes}
    for entry in entries:
        for event in entry.events:
            if event.label in by_class:
                by_class[event.label].append(Detection(entry, event))
    return by_class


def stored_answers(folder: ResultsFolder) -> dict[str, str]:
    """By the detections' keys."""
    path = folder.records / RECORD
    return dict(read_versioned(path, RECORD_FORMAT)["answers"]) if path.exists() else {}


def calibrate(folder: ResultsFolder, tables: Sequence[Path], target: float) -> list[ClassPrecision]:
    """Add the answers in those tables to the folder's, and write each class's precision and the labels."""
    if not 0 < target < 1:
        raise InputError(f"The target is a precision between 0 and 1, not {target:g}.")
    entries = [entry for entry in folder.journal.entries() if entry.is_done]
    everything = {one.key: one for found in detections_by_class(entries, folder.classes).values() for one in found}
    given: dict[str, str] = {}
    for row in (row for table in tables for row in read_table(table, ["detection", "answer"]) if row.has("answer")):
        key, answer = row.cells["detection"], row.cells["answer"].casefold()
        if answer not in ANSWERS:
            raise row.error(f"the answer is yes, no or unsure, not '{answer}'.")
        if key not in everything:
            raise row.error(f"{folder.path} has no such detection. Is this the review of another folder?")
        given[key] = answer if given.get(key, answer) == answer else UNSURE  # where two people disagree
    with folder.locked():
        answers = stored_answers(folder) | given
        if not answers:
            raise InputError(f"{folder.path}: has no answers yet. Give the table that the page of `pmam review` saves.")
        write_json(folder.records / RECORD, {"format": RECORD_FORMAT, "answers": answers})
        by_class = detections_by_class(folder.results(), folder.classes)
        rows = [_class_precision(name, found, answers, target) for name, found in by_class.items()]
        folder.outputs.write(PRECISION, write_table, ClassPrecision._fields, rows)
        judged = [(one, answers[key] == YES) for key, one in everything.items() if answers.get(key) in (YES, NO)]
        folder.outputs.write(LABELS, write_table, STRONG_COLUMNS, _label_rows(judged))
    return rows


def _class_precision(name: str, found: Sequence[Detection], answers: dict[str, str], target: float) -> ClassPrecision:
    given = np.array([answers.get(one.key, "") for one in found], str)
    counts = Counter(given.tolist())
    row = ClassPrecision(name, len(found), counts[YES], counts[NO], counts[UNSURE])
    judged = np.isin(given, [YES, NO])
    if not judged.any():
        return row
    confidences = np.array([one.confidence for one in found])
    bouts = np.array([f"{one.entry.identity} {one.event.onset // BOUT}" for one in found])
    calibration = Calibration(confidences[judged], given[judged] == YES, bouts[judged], confidences[~judged])
    precision, low, high = np.round(calibration.precision(), 3).tolist()
    row = row._replace(precision=precision, low=low, high=high, threshold=calibration.threshold(target))
    if row.threshold is None:
        return row
    precision, low, high = np.round(calibration.precision(row.threshold), 3).tolist()
    kept = int((confidences >= row.threshold).sum())
    return row._replace(kept=kept, kept_precision=precision, kept_low=low, kept_high=high)


def _label_rows(judged: Sequence[tuple[Detection, bool]]) -> Iterator[list[object]]:
    """Each detection's span was gone through for its class alone, and holds an event if the answer was yes."""
    gone = set()
    for (entry, event), is_right in judged:
        if not entry.is_there():
            gone.add(entry.recording.name)
            continue
        span = [str(entry.recording.path), *(round(time / entry.slowdown(), TIME_DECIMALS) for time in event[:2])]
        yield [*span, f"{Mark.ANNOTATED.value}: {event.label}"]
        if is_right:
            yield [*span, event.label]
    if gone:
        log.warning("%s leaves out the recordings that are no longer there: %s.", LABELS, some_of(sorted(gone)))
