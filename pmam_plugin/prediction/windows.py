"""The sliding-window engine: recordings are cut into windows, scored in shared batches, and joined again."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.evaluation.scores import Scores


class Window(NamedTuple):
    """A stretch of a recording, as the network hears it."""

    start: int  # in frames
    audio: np.ndarray  # at most one clip long
    embeddings: np.ndarray | None = None  # stored ones, of the recording's first clip


class Windower:
    """Takes audio in chunks of any size, and keeps no more of it than the next window needs."""

    def __init__(self, grid: FrameGrid, overlap: int, embeddings: np.ndarray | None = None) -> None:
        self.grid = grid
        self.step = grid.frames - overlap
        self.embeddings = embeddings
        self.samples = 0
        self._buffer = np.zeros(0, np.float32)
        self._buffer_start = 0  # this and the next two are frames
        self._next_start = 0
        self._covered = 0

    def push(self, chunk: np.ndarray) -> list[Window]:
        """The windows that this chunk completes."""
        self._buffer = np.concatenate([self._buffer, chunk])
        self.samples += len(chunk)
        windows = []
        while self._next_start * self.grid.hop + self.grid.samples <= self.samples:
            windows.append(self._cut(self._next_start))
            self._next_start += self.step
        return windows

    def finish(self) -> list[Window]:
        """The last window is flush with the end, so that it holds audio instead of padding."""
        frames = self.grid.frames_covering(self.samples)
        return [self._cut(max(frames - self.grid.frames, 0))] if frames > self._covered else []

    def _cut(self, start: int) -> Window:
        self._buffer = self._buffer[(start - self._buffer_start) * self.grid.hop :]
        self._buffer_start = start
        self._covered = start + self.grid.frames
        return Window(start, self._buffer[: self.grid.samples], self.embeddings)


class Stitcher:
    """Fades each window's scores in over the last `overlap` frames of the window before."""

    def __init__(self, overlap: int, classes: int) -> None:
        self.overlap = overlap
        self._done = 0
        self._held = np.zeros((0, classes), np.float32)

    def add(self, start: int, scores: np.ndarray) -> np.ndarray:
        """Returns the frames that no later window will change."""
        scores = scores[self._done - start :].copy()
        held = len(self._held)
        fade = (np.arange(held, dtype=np.float32)[:, None] + 0.5) / max(held, 1)
        scores[:held] = self._held * (1 - fade) + scores[:held] * fade
        final = max(len(scores) - self.overlap, 0)
        self._held = scores[final:]
        self._done += final
        return scores[:final]

    def finish(self) -> np.ndarray:
        """The frames that were held back for a window that will not come."""
        return self._held


class WindowedRecording:
    """One recording on its way through an `Engine`."""

    def __init__(self, grid: FrameGrid, classes: tuple[str, ...], overlap: int, embeddings: np.ndarray | None) -> None:
        self._grid = grid
        self._classes = classes
        self._windower = Windower(grid, overlap, embeddings)
        self._stitcher = Stitcher(overlap, len(classes))
        self._final: list[np.ndarray] = []
        self._frames_taken = 0
        self._windows_waiting = 0
        self._ended = False

    @property
    def samples(self) -> int:
        """How much audio has come in."""
        return self._windower.samples

    @property
    def finished(self) -> bool:
        """Whether the audio has ended and all of it is scored."""
        return self._ended and not self._windows_waiting

    def cut(self, chunk: np.ndarray, *, last: bool) -> list[Window]:
        """The windows that this chunk completes. Each must come back through `stitch`, in order."""
        windows = self._windower.push(chunk)
        if last:
            windows += self._windower.finish()
        self._ended = last
        self._windows_waiting += len(windows)
        self._release_end()
        return windows

    def stitch(self, window: Window, scores: np.ndarray) -> None:
        """Join a window's scores `[frames,C]` to those before."""
        self._final.append(self._stitcher.add(window.start, scores))
        self._windows_waiting -= 1
        self._release_end()

    def take(self) -> Scores:
        """The scores that have become final since the last call."""
        values = np.concatenate([np.zeros((0, len(self._classes)), np.float32), *self._final])
        edges = (self._frames_taken + np.arange(len(values) + 1)) * self._grid.hop
        self._final = []
        self._frames_taken += len(values)
        return Scores(np.minimum(edges, self.samples) / self._grid.sample_rate, values, self._classes)

    def _release_end(self) -> None:
        if self.finished:
            self._final.append(self._stitcher.finish())


class _Queued(NamedTuple):
    recording: WindowedRecording
    window: Window


class Engine:
    """Scores the windows of any number of recordings with one network, in whole batches.

    Validation, testing, files and live audio all go through it. `Scorer.engine` makes one.

    Args:
        score_windows: gives each window's scores `[frames,C]`. They are not read until the next batch is cut, so a GPU
            works while audio is decoded.
        grid: the frames of one window.
        classes: the names of the C columns.
        overlap: the frames that neighbouring windows share, at most half of a window's.
        batch_size: windows at a time.
    """

    def __init__(
        self,
        score_windows: Callable[[Sequence[Window]], Iterator[np.ndarray]],
        grid: FrameGrid,
        classes: tuple[str, ...],
        overlap: int,
        batch_size: int,
    ) -> None:
        self.grid = grid
        self._score_windows = score_windows
        self._classes = classes
        self._overlap = overlap
        self._batch_size = batch_size
        self._queue: list[_Queued] = []
        self._running: list[_Queued] = []
        self._results: Iterator[np.ndarray] = iter(())

    def start(self, embeddings: np.ndarray | None = None) -> WindowedRecording:
        """Begin a recording, with its stored embeddings `[S,D]` if the network reads them."""
        return WindowedRecording(self.grid, self._classes, self._overlap, embeddings)

    def feed(self, recording: WindowedRecording, chunk: np.ndarray, *, last: bool = False) -> None:
        """Take mono audio `[N]` at the grid's sample rate, and score as many whole batches as there are."""
        self._queue += [_Queued(recording, window) for window in recording.cut(chunk, last=last)]
        while len(self._queue) >= self._batch_size:
            self._launch_batch()

    def flush(self) -> None:
        """Score every window that waits, though the batch is not full."""
        if self._queue:
            self._launch_batch()
        self._collect_batch()

    def _launch_batch(self) -> None:
        self._collect_batch()
        self._running = self._queue[: self._batch_size]
        del self._queue[: self._batch_size]
        self._results = self._score_windows([queued.window for queued in self._running])

    def _collect_batch(self) -> None:
        for queued, scores in zip(self._running, self._results, strict=True):
            queued.recording.stitch(queued.window, scores)
        self._running = []
