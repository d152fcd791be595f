"""Audio of any length as half-overlapping clips, and their scores joined again."""

from typing import NamedTuple

import numpy as np

from pmam_plugin.audio.frames import FrameGrid


class Window(NamedTuple):
    start: int  # in frames
    audio: np.ndarray  # at most one clip long
    embeddings: np.ndarray | None = None  # stored ones, of the recording's first clip


class Windower:
    """Takes audio in chunks of any size, and keeps no more of it than the next window needs."""

    def __init__(self, grid: FrameGrid, embeddings: np.ndarray | None = None) -> None:
        self.grid, self.embeddings = grid, embeddings
        self.samples = 0
        self._buffer, self._buffer_start = np.zeros(0, np.float32), 0
        self._next, self._covered = 0, 0  # frames

    def push(self, chunk: np.ndarray) -> list[Window]:
        self._buffer = np.concatenate([self._buffer, chunk])
        self.samples += len(chunk)
        windows = []
        while self._next * self.grid.hop + self.grid.samples <= self.samples:
            windows.append(self._cut(self._next))
            self._next += self.grid.frames - self.grid.frames // 2
        return windows

    def finish(self) -> list[Window]:
        """The last window is flush with the end, so that it holds audio instead of padding."""
        frames = self.grid.frames_covering(self.samples)
        return [self._cut(max(frames - self.grid.frames, 0))] if frames > self._covered else []

    def _cut(self, start: int) -> Window:
        self._buffer = self._buffer[(start - self._buffer_start) * self.grid.hop :]
        self._buffer_start, self._covered = start, start + self.grid.frames
        return Window(start, self._buffer[: self.grid.samples], self.embeddings)


class Stitcher:
    """Fades each window's scores in over the second half of the window before."""

    def __init__(self, grid: FrameGrid, classes: int) -> None:
        self.overlap = grid.frames // 2
        self._done = 0
        self._held = np.zeros((0, classes), np.float32)

    def add(self, start: int, scores: np.ndarray) -> np.ndarray:
        """Returns the frames that no later window will change."""
        scores, held = scores[self._done - start :].copy(), len(self._held)
        fade = (np.arange(held, dtype=np.float32)[:, None] + 0.5) / max(held, 1)
        scores[:held] = self._held * (1 - fade) + scores[:held] * fade
        final = max(len(scores) - self.overlap, 0)
        self._held, self._done = scores[final:], self._done + final
        return scores[:final]

    def finish(self) -> np.ndarray:
        return self._held
