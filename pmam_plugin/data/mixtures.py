"""More training clips, each the sum of two, so that sounds overlap as they do in life."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.fft
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ClipArrays
from pmam_plugin.data.clips import Clips

LEVEL_DB = 4.0  # each part is this much louder or quieter at most, after both are made equally loud
EQUALISER_POINTS = 6


def equaliser_curve(gains_db: np.ndarray, pitches: np.ndarray) -> np.ndarray:
    """The gain at each of the `pitches`, which rise from 0, with `gains_db` spread evenly over their range."""
    return np.interp(pitches, np.linspace(0, pitches[-1], len(gains_db)), gains_db)


class _Playback(NamedTuple):
    """How one part of a mixture is played: equalised, resampled as by a tape, and looped."""

    length: int  # the clip's samples after resampling
    start: int  # the sample at which the loop is entered
    gains_db: np.ndarray  # the equaliser's, from the lowest frequency to the highest
    level_db: float

    def sound(self, audio: np.ndarray) -> np.ndarray:
        """As long as `audio` is."""
        spectrum = scipy.fft.rfft(audio)
        pitch = np.log1p(np.linspace(0, 80, len(spectrum), dtype=np.float32))  # roughly the mel scale
        gains_db = equaliser_curve(self.gains_db, pitch).astype(np.float32)
        resampled = scipy.fft.irfft(spectrum * 10 ** (gains_db / 20), self.length)
        sound = np.resize(np.roll(resampled, -self.start), len(audio))
        return sound * np.float32(10 ** (self.level_db / 20) / (sound.std() + 1e-10))

    def labels(self, clip: Batch, grid: FrameGrid) -> Batch:
        """The clip's row, with its frames in the order in which they are played."""
        centres = (np.arange(grid.frames) + 0.5) * grid.hop
        played = ((centres + self.start) % self.length / self.length * grid.frames).astype(int)
        return clip._replace(embeddings=None).map_sequences(lambda sequence: sequence[:, played])


@dataclass(frozen=True)
class WithMixtures(Dataset[Batch]):
    """The clips, and after them the mixtures. A mixture has the union of its parts' labels, pseudo labels included.

    Its sound follows from the seed and its position alone, so it can be embedded before those labels exist.
    """

    clips: Clips
    settings: MixtureSettings = field(default_factory=MixtureSettings)
    seed: int = 0
    embeddings: ClipArrays | None = None  # the mixtures' own

    @cached_property
    def first_parts(self) -> list[int]:
        """For each mixture, the position of the first of its two clips."""
        counts = {str(split): count for split, count in self.settings.per_clip.items()}
        return [at for split, pool in self.clips.positions.items() for at in pool * counts.get(split, 0)]

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """The pool of each split, with its mixtures."""
        positions = {split: list(pool) for split, pool in self.clips.positions.items()}
        for position, first in enumerate(self.first_parts, len(self.clips)):
            positions[self.clips.pool_of(self.clips.clips[first])].append(position)
        return positions

    @property
    def identity(self) -> dict[str, object] | None:
        """For the stages that depend on the mixtures."""
        return self.settings.model_dump() if self.first_parts else None

    def __len__(self) -> int:
        return len(self.clips) + len(self.first_parts)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        plain = len(self.clips)
        if max(positions) < plain:
            return self.clips[positions]
        return Batch.joined([self.clips[[at]] if at < plain else self._mixture(at - plain) for at in positions])

    def _mixture(self, number: int) -> Batch:
        rng = np.random.default_rng([self.seed, number])
        first = self.first_parts[number]
        split = self.clips.pool_of(self.clips.clips[first])
        pool = self.clips.positions[split]
        parts = self.clips[[first, pool[rng.integers(len(pool))]]]
        # Slowing down cuts some of the clip off, which could make a weak label untrue.
        playbacks = self._draw_playbacks(rng, may_slow_down=split != "weak")
        one, other = (playbacks[row].labels(parts.rows([row]), self.clips.grid) for row in (0, 1))
        mixture = one.with_labels_of(other)
        if split not in ("weak", "unlabeled"):
            mixture = mixture._replace(weak=mixture.strong.amax(1))
        return mixture._replace(
            audio=_joined_sound(parts.audio, playbacks) if self.clips.reads_audio else mixture.audio,
            embeddings=self.embeddings.read([number]) if self.embeddings else None,
        )

    def _draw_playbacks(self, rng: np.random.Generator, *, may_slow_down: bool) -> list[_Playback]:
        speeds = self.settings.speed ** rng.uniform(-1 if may_slow_down else 0, 1, 2)
        lengths = [scipy.fft.prev_fast_len(int(self.clips.grid.samples / speed), real=True) for speed in speeds]
        starts = [int(rng.integers(length)) for length in lengths]
        gains_db = rng.uniform(-1, 1, (2, EQUALISER_POINTS)) * self.settings.equaliser_db
        levels_db = rng.uniform(-LEVEL_DB, LEVEL_DB, 2)
        return list(map(_Playback, lengths, starts, gains_db, levels_db))


def _joined_sound(audio: Tensor, playbacks: Sequence[_Playback]) -> Tensor:
    """`[2,N]` to `[1,N]`, with the peak of the louder part."""
    first, second = (playback.sound(part) for playback, part in zip(playbacks, audio.numpy(), strict=True))
    sound = torch.from_numpy(first + second)[None]
    return sound * (audio.abs().max() / sound.abs().max().clamp_min(1e-10))
