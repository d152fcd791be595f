"""A recording's strong labels as frame targets, for any stretch of it."""

from collections.abc import Mapping

import numpy as np

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus.corpus import Recording


class FrameLabels:
    """`columns` gives each class's place on the last axis. `round_offsets_up` is the setting of fine-tuning."""

    def __init__(
        self, recording: Recording, grid: FrameGrid, columns: Mapping[str, int], round_offsets_up: bool
    ) -> None:
        self.events = recording.events or ()
        self.columns = columns
        self.event_spans = np.array([grid.span(event.onset, event.offset) for event in self.events], int).reshape(-1, 2)
        if round_offsets_up:
            ends = [grid.frames_covering(round(event.offset * grid.sample_rate)) for event in self.events]
            self.event_spans[:, 1] = np.maximum(self.event_spans[:, 1], ends)
        self.unjudged_spans = np.array([grid.span(*stretch) for stretch in recording.unjudged], int).reshape(-1, 2)

    def targets(self, start: int, frames: int) -> np.ndarray:
        """`[frames,C]`: the confidence of each class, from frame `start` on."""
        targets = np.zeros((frames, len(self.columns)), np.float32)
        for number, inside in _within(self.event_spans, start, frames).items():
            event = self.events[number]
            active = targets[inside, self.columns[event.label]]
            np.maximum(active, event.confidence, out=active)
        return targets

    def judged(self, start: int, frames: int) -> np.ndarray:
        """`[frames,C]`: 1 where the targets are known. In an unjudged stretch, that is only during a class's events."""
        judged = np.ones((frames, 1), np.float32)
        for inside in _within(self.unjudged_spans, start, frames).values():
            judged[inside] = 0
        return np.maximum(judged, self.targets(start, frames) > 0)


def _within(spans: np.ndarray, start: int, frames: int) -> dict[int, slice]:
    """By its number, the part of each span that lies in those frames, counted from `start`."""
    clipped = (spans - start).clip(0, frames)
    return {number: slice(*clipped[number]) for number in np.flatnonzero(clipped[:, 0] < clipped[:, 1]).tolist()}
