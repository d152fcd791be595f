"""The marks in the files that `pmam suggest` writes, and checking such a file against what was suggested."""

import difflib
import functools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.audio.finding import folded
from pmam_plugin.errors import Faults, InputError
from pmam_plugin.files import describing, read_versioned
from pmam_plugin.labels.claims import Claim, Label
from pmam_plugin.labels.class_names import Mark
from pmam_plugin.labels.events import Stretch, overlaps, union
from pmam_plugin.labels.matching import NameIndex

log = logging.getLogger(__name__)

ANNOTATED = Mark.ANNOTATED.value
UNCHECKED = "Unchecked"  # a suggested stretch, until someone renames it to Annotated
SUGGESTED = " (suggested)"  # follows the class of a detection
SUGGESTED_AS_TYPED = re.compile(r"\s*(\(\s*sugg\w*|\bsuggested)\s*\)?$", re.IGNORECASE)
MANIFEST = "suggestions.json"
PAGE = "listen.html"
MANIFEST_FORMAT = 2
TIME_TOLERANCE = 0.02  # seconds; programs round times to their samples
LIKE_A_MARK = 0.8  # difflib's ratio
RESTORING = "Deleting sound in Audacity, or opening a table on the wrong sound in Raven, moves labels. Put them back."


def is_stretch(text: str) -> bool:
    """Whether a label marks a suggested stretch, checked or not."""
    return folded(text) in (folded(ANNOTATED), folded(UNCHECKED))


def is_from_suggest(text: str) -> bool:
    """Whether a label still has a mark that only `suggest` writes."""
    return folded(text) == folded(UNCHECKED) or bool(SUGGESTED_AS_TYPED.search(text))


@functools.cache
def mistyped_mark(text: str) -> str | None:
    """The mark of a stretch that a label comes close to, if any."""
    word = text.partition(":")[0].strip().capitalize()
    return next(iter(difflib.get_close_matches(word, [ANNOTATED, UNCHECKED], 1, LIKE_A_MARK)), None)


class SuggestedStretch(NamedTuple):
    """A stretch as it was written out."""

    stretch: Stretch
    detections: Sequence[Stretch]


class SuggestionRound:
    """What one call of `suggest` wrote into a folder. Its recordings are known by their names at that time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stretches: dict[str, list[SuggestedStretch]] = defaultdict(list)
        self.identities: dict[str, str] = {}
        manifest = read_versioned(folder / MANIFEST, MANIFEST_FORMAT)
        with describing(folder / MANIFEST):
            self.channel = int(manifest.get("channel") or 1)
            for entry in manifest["stretches"]:
                detections = [(float(onset), float(offset)) for onset, offset, _ in entry.get("detections", ())]
                stretch = (float(entry["onset"]), float(entry["offset"]))
                self.stretches[entry["filename"]].append(SuggestedStretch(stretch, detections))
                if "identity" in entry:
                    self.identities[entry["filename"]] = entry["identity"]
        self.index = NameIndex(self.stretches)

    def report_unchecked(self, claims: Sequence[Claim]) -> None:
        """Warn of the stretches that none of the round's checked claims calls Annotated."""
        checked = {
            (claim.name, one.stretch)
            for claim in claims
            for one in self.stretches[claim.name]
            if any(is_stretch(label.text) and _is_at(label, one.stretch) for label in claim.labels)
        }
        if left := sum(map(len, self.stretches.values())) - len(checked):
            log.warning(
                "%s: %d stretches are still %s, or are gone. Nothing in them is used.", self.folder, left, UNCHECKED
            )


def checked_labels(claim: Claim, suggested: Sequence[SuggestedStretch] | None) -> list[Label]:
    """Of a returned file's labels, the annotated stretches and the events that count, without their marks.

    Args:
        claim: The labels as they came back.
        suggested: The recording's stretches. None for a file that was taken out of its round's folder.
    """
    stretches = [label for label in claim.labels if is_stretch(label.text)]
    if suggested is None:
        suggested = [SuggestedStretch(label.stretch, []) for label in stretches]
    _check_unmoved(claim, stretches, suggested)
    counted = [label for label in stretches if not is_from_suggest(label.text)]
    annotated = union((label.stretch for label in counted), math.inf)
    unchecked = [one.stretch for one in suggested if not any(_is_at(label, one.stretch) for label in counted)]
    unchecked = union(unchecked, math.inf)
    faults = Faults()
    for label in claim.labels:
        if is_stretch(label.text):
            continue
        in_unchecked = overlaps(label.stretch, unchecked)
        if overlaps(label.stretch, annotated) or (annotated and not in_unchecked):
            counted.append(label._replace(text=SUGGESTED_AS_TYPED.sub("", label.text) or Mark.UNKNOWN.value))
        elif not is_from_suggest(label.text):
            advice = f"Once a stretch is done, rename its {UNCHECKED} to {ANNOTATED}. Until then, delete this label."
            faults.add(
                InputError(f"{claim.place(label)}: '{label.text}' is in no stretch called {ANNOTATED}. {advice}")
            )
    faults.raise_any()
    return counted


def _check_unmoved(claim: Claim, stretches: Sequence[Label], suggested: Sequence[SuggestedStretch]) -> None:
    """Cutting out a whole stretch can put a later one just where another was. Its detections give it away."""
    detections = [label for label in claim.labels if SUGGESTED_AS_TYPED.search(label.text)]
    faults = Faults()
    for label in stretches:
        own = next((one for one in suggested if _is_at(label, one.stretch)), None)
        if own is None:
            onset, offset = min((one.stretch for one in suggested), key=lambda near: abs(near[0] - label.onset))
            cause = f"the nearest that was suggested is from {onset:g} to {offset:g} s"
        elif later := [one for one in suggested if _has_moved_onto(one, own, detections)]:
            cause = f"its detections are those of the stretch from {later[0].stretch[0]:g} s"
        else:
            continue
        stretch = f"the stretch from {label.onset:g} to {label.offset:g} s in {claim.name}"
        faults.add(InputError(f"{claim.place(label)}: {stretch} has moved; {cause}. {RESTORING}"))
    faults.raise_any()


def _has_moved_onto(later: SuggestedStretch, own: SuggestedStretch, detections: Sequence[Label]) -> bool:
    shift = later.stretch[0] - own.stretch[0]
    inside = [label for label in detections if shift > 0 and overlaps(label.stretch, [own.stretch])]
    moved = [(onset - shift, offset - shift) for onset, offset in later.detections]

    def count_at(places: Sequence[Stretch]) -> int:
        return sum(any(_is_at(label, place, 1e-3) for place in places) for label in inside)

    return bool(inside) and count_at(moved) == len(inside) and not count_at(own.detections)


def _is_at(label: Label, stretch: Stretch, tolerance: float = TIME_TOLERANCE) -> bool:
    return abs(label.onset - stretch[0]) <= tolerance and abs(label.offset - stretch[1]) <= tolerance
