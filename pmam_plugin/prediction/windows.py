"""The sliding-window engine: recordings are cut into windows, scored in shared batches, and joined again."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.evaluation.scores import Scores

BATCHES_AHEAD = 4  # for each thread, so that none runs dry while events are found and written
SWITCH_INTERVAL = 1e-4  # seconds; by default a batch would wait 5 ms for Python's lock after each of its layers


class Window(NamedTuple):
    """A stretch of a recording, as long as the network's input."""

    start: int  # in frames
    audio: np.ndarray  # at most one clip long
    embeddings: np.ndarray | None = None  # stored ones, of the recording's first clip


ScoreWindows = Callable[[Sequence[Window]], Iterator[np.ndarray]]


class WindowedRecording:
    """One recording in an `Engine`: its audio is cut into windows, and their scores are cross-faded.

    It keeps no more audio than the next window needs. Positions are in frames.
    """

    def __init__(
        self, grid: FrameGrid, classes: tuple[str, ...], overlap: int, pad_last: bool, embeddings: np.ndarray | None
    ) -> None:
        self.samples = 0
        self._grid = grid
        self._classes = classes
        self._overlap = overlap
        self._pad_last = pad_last
        self._embeddings = embeddings
        self._ended = False
        self._audio = np.zeros(0, np.float32)
        self._audio_start = 0
        self._next_start = 0
        self._covered = 0
        self._windows_waiting = 0
        self._final: list[np.ndarray] = []  # scores that no later window will change
        self._final_end = 0
        self._taken = 0
        self._tail = np.zeros((0, len(classes)), np.float32)  # the scores that the next window overlaps

    @property
    def finished(self) -> bool:
        """Whether the audio has ended and all of it is scored."""
        return self._ended and not self._windows_waiting

    def cut(self, chunk: np.ndarray, *, last: bool) -> list[Window]:
        """The windows that this chunk completes. Each must come back through `stitch`, in order."""
        grid = self._grid
        self._audio = np.concatenate([self._audio, chunk])
        self.samples += len(chunk)
        self._ended = last
        windows = []
        while self._next_start * grid.hop + grid.samples <= self.samples:
            windows.append(self._window_at(self._next_start))
            self._next_start += grid.frames - self._overlap
        frames = grid.frames_covering(self.samples)
        if last and frames > self._covered:
            flush_with_end = max(frames - grid.frames, 0)  # so that it holds audio instead of padding
            windows.append(self._window_at(self._next_start if self._pad_last else flush_with_end))
        self._windows_waiting += len(windows)
        return windows

    def _window_at(self, start: int) -> Window:
        self._audio = self._audio[(start - self._audio_start) * self._grid.hop :]
        self._audio_start = start
        self._covered = start + self._grid.frames
        return Window(start, self._audio[: self._grid.samples], self._embeddings)

    def stitch(self, window: Window, scores: np.ndarray) -> None:
        """Fade a window's scores `[frames,C]` in over the end of the window before."""
        scores = scores[self._final_end - window.start :].copy()
        shared = len(self._tail)
        fade = (np.arange(shared, dtype=np.float32)[:, None] + 0.5) / max(shared, 1)
        scores[:shared] = self._tail * (1 - fade) + scores[:shared] * fade
        final = max(len(scores) - self._overlap, 0)
        self._final.append(scores[:final])
        self._final_end += final
        self._tail = scores[final:]
        self._windows_waiting -= 1

    def take(self) -> Scores:
        """The scores that have become final since the last call."""
        if self.finished:
            self._final.append(self._tail)
            self._tail = self._tail[:0]
        values = np.concatenate([self._tail[:0], *self._final])
        edges = (self._taken + np.arange(len(values) + 1)) * self._grid.hop
        self._final = []
        self._taken += len(values)
        return Scores(np.minimum(edges, self.samples) / self._grid.sample_rate, values, self._classes)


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
        pad_last: whether the last window keeps in step and is padded, instead of ending with the recording.
    """

    def __init__(
        self,
        score_windows: ScoreWindows,
        grid: FrameGrid,
        classes: tuple[str, ...],
        overlap: int,
        batch_size: int,
        pad_last: bool = False,
    ) -> None:
        self.grid = grid
        self.weight: float | None = None  # the power of its scores, in an ensemble that multiplies them
        self._score_windows = score_windows
        self._classes = classes
        self._overlap = overlap
        self._batch_size = batch_size
        self._pad_last = pad_last
        self._queue: list[tuple[WindowedRecording, Window]] = []
        self._running: deque[Iterator[tuple[tuple[WindowedRecording, Window], np.ndarray]]] = deque()
        self._most_running = 1

    def start(self, embeddings: np.ndarray | None = None) -> WindowedRecording:
        """Begin a recording, with its stored embeddings `[S,D]` if the network reads them."""
        return WindowedRecording(self.grid, self._classes, self._overlap, self._pad_last, embeddings)

    def feed(self, recording: WindowedRecording, chunk: np.ndarray, *, last: bool = False) -> None:
        """Take mono audio `[N]` at the grid's sample rate, and score as many whole batches as there are."""
        self._queue += [(recording, window) for window in recording.cut(chunk, last=last)]
        while len(self._queue) >= self._batch_size:
            self._launch_batch()

    def flush(self) -> None:
        """Score every window that waits, though the batch is not full."""
        if self._queue:
            self._launch_batch()
        while self._running:
            self._collect_batch()

    def use_threads(self, pool: Executor, threads: int) -> None:
        """From now on, score several batches at once. Each holds the same windows as it would without."""
        self._score_windows = functools.partial(_in_thread, pool, self._score_windows)
        self._most_running = threads * BATCHES_AHEAD

    def _launch_batch(self) -> None:
        if len(self._running) == self._most_running:
            self._collect_batch()
        batch = self._queue[: self._batch_size]
        del self._queue[: self._batch_size]
        self._running.append(zip(batch, self._score_windows([window for _, window in batch]), strict=True))

    def _collect_batch(self) -> None:
        for (recording, window), scores in self._running.popleft():
            recording.stitch(window, scores)


def _in_thread(pool: Executor, score_windows: ScoreWindows, windows: Sequence[Window]) -> Iterator[np.ndarray]:
    """Begins at once, and waits only when it is read."""
    return itertools.chain.from_iterable(pool.map(lambda batch: list(score_windows(batch)), [windows]))


@contextmanager
def sharing_cores(engines: Sequence[Engine], threads: int) -> Iterator[None]:
    """Divide torch's cores among that many threads of batches, as a small network cannot keep several busy."""
    if threads == 1:
        yield
        return
    cores, interval = torch.get_num_threads(), sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL)
    torch.set_num_threads(max(cores // threads, 1))
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
    try:
        for engine in engines:
            engine.use_threads(pool, threads)
        yield
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
        sys.setswitchinterval(interval)
