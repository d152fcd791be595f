"""Checking a system's output against a reference: its clips, its classes and its times."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pmam_plugin.audio.finding import clip_id, folded
from pmam_plugin.errors import InputError, some_of, suggestion
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.class_names import class_key
from pmam_plugin.labels.events import Event

DETECTION_OVERRUN = 0.5  # seconds by which an event may end after its clip; DESED lengthens short ones, even at the end
DURATION_TOLERANCE = 1.0  # seconds, or the clip's own length if that is less
OTHER_UNIT = 200  # times as long, which no system's events are
_UNIT_HINT = "All times must be in seconds."


def match_clips(
    names: Collection[str], clips: Collection[str], origin: object, aliases: Mapping[str, str] | None = None
) -> dict[str, str]:
    """For each of a system's names, the reference's clip that it means, or the name itself if there is none.

    Letter case, the encoding of accents and an audio suffix do not matter, and one side may give fewer folders.
    `aliases` has clips by further names.
    """
    by_file_name = defaultdict(list)
    for clip in sorted(set(clips) - set(names)):
        by_file_name[_parts(clip)[0]].append(clip)
    matched: dict[str, str] = {}
    for name in names:
        meant = aliases.get(name, name) if aliases else name
        parts = _parts(meant)
        alike = [meant] if meant in clips else by_file_name[parts[0]]
        fitting = [clip for clip in alike if _parts(clip) == parts] or [
            clip for clip in alike if all(ours == theirs for ours, theirs in zip(parts, _parts(clip), strict=False))
        ]
        if len(fitting) > 1:
            raise InputError(f"{origin}: '{name}' could be any of the clips {some_of(fitting)}.")
        clip = fitting[0] if fitting else name
        if matched.setdefault(clip, name) != name:
            raise InputError(f"{origin}: both '{matched[clip]}' and '{name}' could be the clip {clip}.")
    return {name: clip for clip, name in matched.items()}


def _parts(name: str) -> list[str]:
    """The file's name, and then its folders from the innermost out."""
    return folded(clip_id(name)).split("/")[::-1]


def respelled(scores: Mapping[str, Scores], classes: Collection[str], origin: object) -> dict[str, Scores]:
    """The scores with `classes` spelled as they are there. Every one of those must have scores."""
    scored = next(iter(scores.values())).classes
    key = class_key(scored)
    spellings = {key(name): name for name in classes}
    own = {name: spellings.get(key(name), name) for name in scored}
    if lacking := sorted(set(classes) - set(own.values())):
        hint = suggestion(lacking[0], own.values())
        raise InputError(f"{origin}: has no scores for the reference's classes {some_of(lacking)}. {hint}")
    return {clip: replace(found, classes=tuple(map(own.__getitem__, found.classes))) for clip, found in scores.items()}


def _check_ends(reference: Reference, scores: Mapping[str, Scores], origin: object) -> None:
    """Durations set how many false alarms are allowed, so wrong ones give a wrong score.

    Scores may go on after a short clip, as far as the longest: some systems pad all clips to one length.
    """
    longest = max(reference.durations[clip] for clip in reference.events)
    for clip in reference.events:
        duration, end = reference.durations[clip], scores[clip].end
        tolerance = min(DURATION_TOLERANCE, duration, end)
        if duration > end + tolerance or end > longest + tolerance:
            raise InputError(f"{origin}: {clip} lasts {duration:g} s, but its scores end at {end:g} s. {_UNIT_HINT}")


def check_events(events: Mapping[str, Sequence[Event]], ends: Mapping[str, float], origin: object) -> None:
    """Refuse an event that lies past the end of its clip."""
    for clip, in_clip in events.items():
        for event in in_clip:
            if event.offset > ends[clip] + DETECTION_OVERRUN:
                raise InputError(
                    f"{origin}: {event.label} in {clip} lasts from {event.onset:g} to {event.offset:g} s, "
                    f"but the clip ends at {ends[clip]:g} s. {_UNIT_HINT}"
                )


def timed_by(reference: Reference, scores: Mapping[str, Scores], labels: object, durations: object) -> Reference:
    """The reference with a duration for every clip, checked against the scores. The last two name its files."""
    reference = reference.with_durations({clip: found.end for clip, found in scores.items()})
    _check_ends(reference, scores, durations)
    ends = {clip: max(reference.durations[clip], scores[clip].end) for clip in reference.events}
    check_events(reference.events, ends, labels)
    return reference


def check_detections(detections: Mapping[str, Sequence[Event]], reference: Reference, origin: object) -> None:
    """Refuse detections whose classes are spelled otherwise than the reference's, or whose times have another unit."""
    detected = [event for events in detections.values() for event in events]
    if not detected:
        return
    classes = {event.label for event in detected}
    by_letters = {_letters(name): name for name in set(reference.classes) - classes}
    for name in sorted(classes - set(reference.classes)):
        if meant := by_letters.get(_letters(name)):
            raise InputError(f"{origin}: has the class '{name}', where the reference has '{meant}'. Spell them alike.")
    if classes.isdisjoint(reference.classes):
        raise InputError(
            f"{origin}: none of its classes ({some_of(sorted(classes))}) is among the reference's "
            f"({some_of(reference.classes)})."
        )
    true = [event for events in reference.events.values() for event in events]
    ratios = _typical_times(detected) / _typical_times(true)
    if ratios.min() > OTHER_UNIT or ratios.max() < 1 / OTHER_UNIT:
        raise InputError(f"{origin}: its times are about {ratios[0]:.3g} times the reference's. {_UNIT_HINT}")


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]+", "", folded(name))


def _typical_times(events: Sequence[Event]) -> np.ndarray:
    """The median offset and the median length."""
    return np.median([(event.offset, event.offset - event.onset) for event in events], 0)
