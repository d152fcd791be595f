"""Events, and the timed labels of one recording."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

Stretch = tuple[float, float]
"""An onset and an offset, in seconds."""

POINT_REACH = 0.25  # seconds on either side of an event of no length that may or may not belong to it
SHORTEST_STRETCH = 0.001  # seconds; a shorter one comes from rounding


class Event(NamedTuple):
    """A sound of the class `label`, from `onset` to `offset` in seconds, with a `confidence` from 0 to 1."""

    onset: float
    offset: float
    label: str
    confidence: float = 1.0


def merge_overlaps(events: Iterable[Event]) -> list[Event]:
    """Join events of one class and one confidence that overlap or touch."""
    merged: list[Event] = []
    for event in sorted(events, key=lambda event: (event.label, event.confidence, event.onset)):
        last = merged[-1] if merged else None
        if last and (last.label, last.confidence) == (event.label, event.confidence) and event.onset <= last.offset:
            merged[-1] = last._replace(offset=max(last.offset, event.offset))
        else:
            merged.append(event)
    return sorted(merged)


def around(time: float) -> Stretch:
    """Where a sound may be that was marked only by a point."""
    return max(time - POINT_REACH, 0.0), time + POINT_REACH


def gaps(stretches: Iterable[Stretch], duration: float) -> list[Stretch]:
    """What the stretches leave uncovered between 0 and `duration`, in order."""
    gaps = []
    covered = 0.0
    for onset, offset in [*sorted(stretches), (duration, duration)]:
        if min(onset, duration) - covered >= SHORTEST_STRETCH:
            gaps.append((covered, min(onset, duration)))
        covered = max(covered, offset)
    return gaps


def total_seconds(stretches: Iterable[Stretch]) -> float:
    """The sum of their lengths."""
    return sum(offset - onset for onset, offset in stretches)


def seconds_within(stretch: Stretch, others: Sequence[Stretch]) -> float:
    """How much of a stretch lies in the others, which are sorted and disjoint."""
    onset, offset = stretch
    first = bisect.bisect_right(others, onset, key=lambda other: other[1])
    stop = bisect.bisect_left(others, offset, key=lambda other: other[0])
    return sum(min(offset, other[1]) - max(onset, other[0]) for other in others[first:stop])


def overlaps(stretch: Stretch, others: Sequence[Stretch]) -> bool:
    """Whether a stretch or a point lies partly in sorted, disjoint others, by more than rounding explains."""
    onset, offset = stretch
    return seconds_within((onset, max(offset, onset + 2 * SHORTEST_STRETCH)), others) > SHORTEST_STRETCH


def union(stretches: Iterable[Stretch], duration: float) -> list[Stretch]:
    """What the stretches cover between 0 and `duration`, as sorted, disjoint ones."""
    return gaps(gaps(stretches, duration), duration)


@dataclass
class TimedLabels:
    """All that timed labels say about one recording."""

    events: list[Event] = field(default_factory=list)
    unknown: list[Stretch] = field(default_factory=list)
    """Sounds that could be of any class."""
    annotated: list[Stretch] = field(default_factory=list)
    """The stretches that were gone through. With none, here or in `annotated_for`, all of the recording was."""
    points: list[Event] = field(default_factory=list)
    """Events of no length: the sound is there, but nobody said from when to when."""
    annotated_for: list[Event] = field(default_factory=list)
    """The stretches that were gone through for one class alone."""

    def extend(self, other: "TimedLabels") -> None:
        """Add what another file says about the same recording."""
        self.events += other.events
        self.unknown += other.unknown
        self.annotated += other.annotated
        self.points += other.points
        self.annotated_for += other.annotated_for

    def shifted(self, seconds: float) -> "TimedLabels":
        """The same labels that much later. What would come before the start is dropped."""
        return self._moved(lambda time: max(time + seconds, 0.0))

    def between(self, onset: float, offset: float) -> "TimedLabels":
        """The labels of that stretch, timed from its start."""
        part = self._moved(lambda time: min(max(time, onset), offset) - onset)
        if (self.annotated or self.annotated_for) and not (part.annotated or part.annotated_for):
            part.unknown = [(0.0, offset - onset)]
        points = [point for point in self.points if onset <= point.onset < offset]
        return replace(
            part, points=[point._replace(onset=point.onset - onset, offset=point.onset - onset) for point in points]
        )

    def with_points_lasting(self, seconds: float | None, duration: float) -> "TimedLabels":
        """With each point as an event of that length, if there is one, centred on it and within the recording."""
        if not seconds:
            return self
        events = [
            point._replace(onset=point.onset - seconds / 2, offset=point.onset + seconds / 2) for point in self.points
        ]
        return replace(self, events=self.events + TimedLabels(events).between(0, duration).events, points=[])

    def _moved(self, move: Callable[[float], float]) -> "TimedLabels":
        def moved(stretches: list[Stretch]) -> list[Stretch]:
            return [(move(onset), move(offset)) for onset, offset in stretches if move(onset) < move(offset)]

        def moved_events(events: list[Event]) -> list[Event]:
            return [Event(*stretch, *event[2:]) for event in events for stretch in moved([event[:2]])]

        events, annotated_for = moved_events(self.events), moved_events(self.annotated_for)
        return TimedLabels(events, moved(self.unknown), moved(self.annotated), self.points, annotated_for)

    @property
    def doubtful(self) -> list[Stretch]:
        """The unknown sounds, and the surroundings of the points."""
        return self.unknown + [around(point.onset) for point in self.points]

    def unjudged(self, duration: float) -> tuple[Stretch, ...]:
        """Sorted, disjoint stretches in which a class is not known to be absent, unless `judged_for` says so."""
        unannotated = gaps(self.annotated, duration) if self.annotated or self.annotated_for else []
        return tuple(union(self.doubtful + unannotated, duration))

    def judged_for(self, duration: float) -> tuple[Event, ...]:
        """The parts of the unjudged stretches that were judged for one class. A class's are disjoint."""
        by_class = defaultdict(list)
        for onset, offset, label, _ in self.annotated_for:
            by_class[label].append((onset, offset))
        return tuple(
            Event(*stretch, label)
            for label, stretches in sorted(by_class.items())
            for stretch in gaps(gaps(stretches, duration) + self.doubtful + self.annotated, duration)
        )
