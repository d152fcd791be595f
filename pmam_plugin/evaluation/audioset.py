"""AudioSet's strong labels as they are published (Hershey et al., ICASSP 2021), and that benchmark's conventions."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pmam_plugin.audio.finding import folded
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.tables import read_lines

log = logging.getLogger(__name__)

COLUMNS = {"filename": "segment_id"}


def is_audioset(labels: Path) -> bool:
    """Whether a table has the header of AudioSet's strong labels."""
    return any("segment_id" in line and "start_time_seconds" in line for line in read_lines(labels)[:1])


def read_class_names(table: Path) -> ClassNames:
    """From a table such as mid_to_display_name.tsv, which has no header, and a label and its name in each row."""
    labels: dict[str, list[str]] = {}
    for number, line in enumerate(map(str.strip, read_lines(table)), 1):
        label, _, name = line.partition("\t")
        if name:
            labels.setdefault(name, []).append(label)
        elif line:
            raise InputError(f"{table}, line {number}: needs a label and its name, with a tab between them.")
    return ClassNames(merged=labels)


def segments_by_name(segments: Collection[str]) -> dict[str, str]:
    """The clips VIDEO_MILLISECONDS by the other names that their files go by: with a Y before, or the video alone."""
    clips_of = Counter(segment.rpartition("_")[0] for segment in segments)
    by_name = {f"Y{segment}": segment for segment in segments}
    for segment in segments:
        video = segment.rpartition("_")[0]
        if clips_of[video] == 1:
            by_name |= {video: segment, f"Y{video}": segment}
    return by_name


def with_shared_classes(reference: Reference, classes: Collection[str], origin: object) -> Reference:
    """Without the classes that a system lacks, as nine of the evaluation set's are not in the training set."""
    known = set(map(folded, classes))
    lacking = {name for name in reference.classes if folded(name) not in known}
    if 2 * len(lacking) > len(reference.classes):
        raise InputError(
            f"{origin}: has no scores for most of the reference's classes, such as {some_of(sorted(lacking))}. "
            "If it has their names, pass --class-names mid_to_display_name.tsv."
        )
    if lacking:
        log.warning("%d classes have no scores and are left out: %s.", len(lacking), some_of(sorted(lacking), 10))
    events = {
        clip: [event for event in found if event.label not in lacking] for clip, found in reference.events.items()
    }
    return replace(reference, events=events)
