"""What one label file says about one recording, and what several such claims add up to."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.errors import Faults, InputError
from pmam_plugin.labels.class_names import AnnotatedFor, ClassNames, Mark, Meaning
from pmam_plugin.labels.desed import labels_of
from pmam_plugin.labels.events import Event, Stretch, TimedLabels, gaps, overlaps, seconds_within, union

WHOLE = (0.0, math.inf)


class Label(NamedTuple):
    """A row of a label file, in the recording's true seconds and the file's own words. A tag's times are 0."""

    onset: float
    offset: float
    text: str
    confidence: float = 1.0
    line: int | None = None

    @property
    def stretch(self) -> Stretch:
        """Its onset and offset."""
        return self.onset, self.offset


@dataclass
class Claim:
    """The labels that one file gives to one recording."""

    file: Path
    name: str
    """Of the recording, as the file gives it."""
    recording: str
    """Its identity."""
    digest: str = ""
    """Of the rows, by which they are known if the file is moved."""
    is_timed: bool = True
    labels: list[Label] = field(default_factory=list)
    labels_known: int = 0
    """How many of the project's labels, in the order of their first use, there were when this claim was made."""

    def place(self, label: Label) -> str:
        """The file and the line, for messages."""
        return f"{self.file}, line {label.line}" if label.line else str(self.file)

    def meanings(self, names: ClassNames) -> list[tuple[Label, Meaning]]:
        """Each label, with the class or the mark that it stands for."""
        return [(label, names.meaning(label.text, self.file)) for label in self.labels]

    def classes(self, names: ClassNames) -> set[str]:
        """Those that it says are there."""
        return {meaning for _, meaning in self.meanings(names) if isinstance(meaning, str)}

    def stretches(self, names: ClassNames) -> dict[Meaning, list[Stretch]]:
        """Where it was gone through, sorted and disjoint, by mark. With none, all of the recording was."""
        by_mark = defaultdict(list)
        for label, meaning in self.meanings(names):
            if meaning is Mark.ANNOTATED or isinstance(meaning, AnnotatedFor):
                by_mark[meaning].append(label.stretch)
        return {mark: union(found, math.inf) for mark, found in by_mark.items()}

    def timed(self, names: ClassNames) -> TimedLabels:
        """Its labels, by what they mean."""
        timed = TimedLabels()
        for label in self.labels:
            timed.extend(labels_of(Event(*label[:4]), names, self.place(label)))
        return timed


def by_recording(claims: Iterable[Claim]) -> defaultdict[str, list[Claim]]:
    """By identity."""
    grouped = defaultdict(list)
    for claim in claims:
        grouped[claim.recording].append(claim)
    return grouped


def remainder(earlier: Claim, present: Sequence[Claim], names: ClassNames) -> Claim | None:
    """What an earlier claim says that no present one about its recording replaces, if anything."""
    present = [claim for claim in present if claim.is_timed == earlier.is_timed]
    own_file = [claim for claim in present if claim.file == earlier.file]
    whole = [claim for claim in present if not claim.stretches(names)]
    marks = earlier.stretches(names)
    if not marks:
        has_moved = whole and earlier.classes(names) <= set().union(*(claim.classes(names) for claim in whole))
        return None if own_file or has_moved else earlier
    if any(claim in whole for claim in own_file):
        return None
    given = [claim.stretches(names) for claim in present]
    lost: list[Stretch] = []
    replaced: list[Stretch] = []
    for label, meaning in earlier.meanings(names):
        if meaning in marks:
            is_given = any(overlaps(label.stretch, stretches.get(meaning, [])) for stretches in given)
            (replaced if is_given else lost).append(label.stretch)
    if not lost:
        return None
    lost, replaced = union(lost, math.inf), union(replaced, math.inf)
    labels = [one for one in earlier.labels if overlaps(one.stretch, lost) or not overlaps(one.stretch, replaced)]
    return replace(earlier, labels=labels)


@dataclass(frozen=True)
class ClassesLookedFor:
    """Which classes each claim looked for: those that the project had when it was made, and its own.

    Args:
        names: The classes.
        first_used: For each class, its place among the project's labels. It is -1 if it was always looked for.
    """

    names: ClassNames
    first_used: Mapping[str, int]

    def looked_for(self, claim: Claim) -> dict[str, list[Stretch]]:
        """By class, the stretches in which it is absent unless the claim has it."""
        stretches = claim.stretches(self.names) or {Mark.ANNOTATED: [WHOLE]}
        known = {name for name, place in self.first_used.items() if place < claim.labels_known}
        found = dict.fromkeys(known | claim.classes(self.names), stretches.get(Mark.ANNOTATED, []))
        for mark, own in stretches.items():
            if isinstance(mark, AnnotatedFor):
                found[mark.label] = union(found.get(mark.label, []) + own, math.inf)
        return found

    def timed(self, claims: Sequence[Claim], classes: Collection[str], duration: float) -> TimedLabels:
        """All that some timed claims about one recording say, to a model of those classes."""
        labels = TimedLabels()
        for claim in claims:
            labels.extend(claim.timed(self.names))
        looked_for = [self.looked_for(claim) for claim in claims]
        unjudged = {name: gaps((s for one in looked_for for s in one.get(name, [])), duration) for name in classes}
        for_all = gaps((stretch for found in unjudged.values() for stretch in found), duration)
        if not classes:
            for_all = union(labels.annotated or [WHOLE], duration)
        for_one = [Event(*stretch, name) for name in classes for stretch in gaps(unjudged[name] + for_all, duration)]
        unknown = labels.unknown if for_all or for_one else [(0.0, duration)]
        annotated = for_all if gaps(for_all, duration) else []
        return replace(labels, unknown=unknown, annotated=annotated, annotated_for=for_one)

    def tags(self, claims: Sequence[Claim], classes: Collection[str]) -> set[Meaning]:
        """As `timed`, for claims that are tags."""
        tags = {meaning for claim in claims for _, meaning in claim.meanings(self.names)}
        tags = {tag for tag in tags if isinstance(tag, str) or tag is Mark.UNKNOWN}
        looked_for = {name for claim in claims for name in self.looked_for(claim)}.intersection(classes)
        if len(looked_for) == len(classes):
            return tags
        return {*tags, *map(AnnotatedFor, looked_for)} if looked_for else {*tags, Mark.UNKNOWN}

    def check_agreement(self, claims: Sequence[Claim]) -> None:
        """Refuse each event that another file, which went through the same sound, says is not there."""
        timed = [claim for claim in claims if claim.is_timed]
        classes_in: dict[Path, set[str]] = defaultdict(set)
        for claim in timed:
            classes_in[claim.file] |= claim.classes(self.names)
        faults = Faults()
        for of_recording in by_recording(timed).values():
            for ours, theirs in permutations(of_recording, 2):
                is_whole = not theirs.stretches(self.names)
                if is_whole != (not ours.stretches(self.names)):
                    continue
                # Whole recordings may be labelled in a file for each class.
                for label in self._denied(ours, theirs, classes_in[theirs.file] if is_whole else self.first_used):
                    cause = f"has {label.text} from {label.onset:g} s in {ours.name}, and {theirs.file} does not"
                    faults.add(InputError(f"{ours.place(label)}: {cause}. Make them agree, or keep only one."))
        faults.raise_any()

    def _denied(self, ours: Claim, theirs: Claim, classes: Collection[str]) -> list[Label]:
        """Our events that lie for the most part where they found their class absent."""
        timed = theirs.timed(self.names)
        absent: dict[Meaning, list[Stretch]] = {}
        for name, stretches in self.looked_for(theirs).items():
            if name in classes:
                possible = [event[:2] for event in timed.events if event.label == name] + timed.doubtful
                absent[name] = gaps(gaps(stretches, math.inf) + possible, math.inf)
        return [
            label
            for label, meaning in ours.meanings(self.names)
            if 2 * seconds_within(label.stretch, absent.get(meaning, [])) > label.offset - label.onset
        ]
