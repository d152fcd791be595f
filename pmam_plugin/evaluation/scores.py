"""Scores over time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pmam_plugin.labels.events import Event

if TYPE_CHECKING:
    import pandas as pd

TIME_DECIMALS = 6  # sed_scores_eval's


class Track(NamedTuple):
    """One class's scores: `values[i]` holds from `boundaries[i]` to `boundaries[i+1]`, in seconds."""

    boundaries: np.ndarray
    values: np.ndarray

    def integral(self, times: np.ndarray) -> np.ndarray:
        """The area under the scores up to each time. Outside the clip they are zero."""
        areas = np.cumsum(self.values * np.diff(self.boundaries))
        return np.interp(times, self.boundaries, np.append(0, areas))

    def at(self, boundaries: np.ndarray) -> np.ndarray:
        """The values on a finer grid."""
        if len(boundaries) == len(self.boundaries):
            return self.values
        return self.values[self.boundaries.searchsorted(boundaries[:-1], "right") - 1]

    def compressed(self) -> "Track":
        """The same scores, with equal neighbours joined."""
        starts = np.flatnonzero(np.append(True, self.values[1:] != self.values[:-1]))
        return Track(np.append(self.boundaries[starts], self.boundaries[-1]), self.values[starts])


@dataclass(frozen=True, eq=False)
class Scores:
    """One recording's scores.

    Args:
        boundaries: `[T+1]` times in seconds. Frame i lasts from `boundaries[i]` to `boundaries[i+1]`.
        values: `[T,C]`, a score for each frame and class.
        classes: the C names.

    Example:
        scores = detector.scores("dawn.flac")
        scores.track("Wren").values.max()
        scores.events(0.5)
    """

    boundaries: np.ndarray
    values: np.ndarray
    classes: tuple[str, ...]

    @classmethod
    def from_tracks(cls, tracks: Mapping[str, Track]) -> "Scores":
        """From each class's track, on all of their boundaries."""
        boundaries = np.unique(np.concatenate([track.boundaries for track in tracks.values()]))
        return cls(boundaries, np.stack([track.at(boundaries) for track in tracks.values()], 1), tuple(tracks))

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """Consecutive stretches as one."""
        boundaries = np.concatenate([parts[0].boundaries[:1], *(part.boundaries[1:] for part in parts)])
        return cls(boundaries, np.concatenate([part.values for part in parts]), parts[0].classes)

    @property
    def end(self) -> float:
        """The last boundary, in seconds."""
        return float(self.boundaries[-1])

    def between(self, start: float, stop: float) -> "Scores":
        """The part between these times in seconds."""
        first = max(int(np.searchsorted(self.boundaries, start, side="right")) - 1, 0)
        last = min(int(np.searchsorted(self.boundaries, stop)), len(self.values))
        return Scores(self.boundaries[first : last + 1].clip(start, stop), self.values[first:last], self.classes)

    def boundary_before(self, time: float) -> float:
        """The last boundary at or before `time`; the first if there is none."""
        return float(self.boundaries[max(int(np.searchsorted(self.boundaries, time, side="right")) - 1, 0)])

    def track(self, name: str) -> Track:
        """One class's scores."""
        return Track(self.boundaries, self.values[:, self.classes.index(name)])

    def only(self, classes: Collection[str]) -> "Scores":
        """The columns of these classes, in the order that they have here."""
        columns = [column for column, name in enumerate(self.classes) if name in classes]
        return Scores(self.boundaries, self.values[:, columns], tuple(self.classes[column] for column in columns))

    def peak(self, event: Event) -> float:
        """The highest score of the event's class during it; 0 if it lies past the end."""
        first = self.boundaries.searchsorted(event.onset, "right") - 1
        inside = self.track(event.label).values[max(first, 0) : self.boundaries.searchsorted(event.offset)]
        return float(inside.max()) if len(inside) else 0.0

    def events(self, thresholds: float | Mapping[str, float]) -> list[Event]:
        """The stretches where a class's score is above its threshold, which is one number or one for each class."""
        by_class = [thresholds[name] for name in self.classes] if isinstance(thresholds, Mapping) else thresholds
        active = self.values > np.asarray(by_class, self.values.dtype)
        columns, edges = np.nonzero(np.diff(active.T, prepend=False, append=False))
        spans = zip(self.boundaries[edges].reshape(-1, 2).tolist(), columns[::2], strict=True)
        return sorted(Event(onset, offset, self.classes[column]) for (onset, offset), column in spans)

    def table(self, classes: Sequence[str] | None = None) -> "pd.DataFrame":
        """The data frame that sed_scores_eval takes: `onset`, `offset`, and a column for each of `classes` or all."""
        import pandas as pd  # here, so that `predict` starts without it

        names = list(classes or self.classes)
        values = self.values[:, [self.classes.index(name) for name in names]]
        columns = np.column_stack([self.boundaries[:-1], self.boundaries[1:], values])
        return pd.DataFrame(columns, columns=["onset", "offset", *names])


def average(members: Sequence[Scores], weights: Sequence[float] | None = None) -> Scores:
    """Their mean on the first one's frames or, with `weights` that add up to 1, their weighted geometric mean."""
    first, *others = members
    values = np.stack([first.values, *(_on_frames_of(first, other) for other in others)], dtype=float).clip(0, 1)
    combined = values.mean(0) if weights is None else np.prod(values ** np.reshape(weights, (-1, 1, 1)), 0)
    return Scores(first.boundaries, combined.astype(first.values.dtype), first.classes)


def _on_frames_of(first: Scores, other: Scores) -> np.ndarray:
    """The other's mean over each of the first one's frames, whatever its frame rate."""
    edges = first.boundaries.clip(*other.boundaries[[0, -1]])
    areas = np.stack([np.diff(other.track(name).integral(edges)) for name in first.classes], 1)
    lengths = np.diff(edges)[:, None]
    # Sample rates round a recording's end differently, so the last frame may lie past another member's.
    last = [other.track(name).values[-1] for name in first.classes]
    return np.where(lengths > 0, areas / lengths.clip(1e-12), last)
