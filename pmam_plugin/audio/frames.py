"""Frame arithmetic, in whole samples."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FrameGrid:
    """A clip of `frames` frames, each `hop` samples long."""

    sample_rate: int
    hop: int
    frames: int

    @property
    def samples(self) -> int:
        return self.hop * self.frames

    def frames_in(self, seconds: float) -> int:
        """The nearest whole number of frames."""
        return (round(seconds * self.sample_rate) + self.hop // 2) // self.hop

    def frames_covering(self, samples: int) -> int:
        return -(-samples // self.hop)

    def span(self, onset: float, offset: float) -> tuple[int, int]:
        """The frames whose centres an event covers; at least one, so that no event is lost."""
        first = self.frames_in(onset)
        return first, max(self.frames_in(offset), first + 1)

    def boundaries(self, samples: int) -> np.ndarray:
        """Frame edges in seconds, ending exactly where the audio does."""
        edges = np.arange(self.frames_covering(samples) + 1) * self.hop
        return np.minimum(edges, samples) / self.sample_rate

    def pad(self, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fill up to one clip with silence, and say which frames hold audio."""
        valid = np.arange(self.frames) < self.frames_covering(len(audio))
        return np.pad(audio, (0, self.samples - len(audio))), valid


def window_starts(total: int, length: int, step: int) -> list[int]:
    """Windows that cover `total` frames, the last one flush with the end."""
    last = max(total - length, 0)
    return [*range(0, last, step), last]
