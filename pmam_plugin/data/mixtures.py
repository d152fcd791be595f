"""More training clips, each the sum of two, so that sounds overlap as they do in life."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy.fft
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import read_rows
from pmam_plugin.data.clips import Clips

LEVEL_DB = 4.0  # each part is this much louder or quieter at most, after both are made equally loud
EQUALISER_POINTS = 6


@dataclass(frozen=True)
class WithMixtures(Dataset[Batch]):
    """The clips, and after them the mixtures. A mixture has the union of its parts' labels, pseudo labels included.

    Its sound follows from the seed and its position alone, so it can be embedded before those labels exist.
    """

    clips: Clips
    settings: MixtureSettings = field(default_factory=MixtureSettings)
    seed: int = 0
    labelled: Dataset[Batch] | None = None  # `clips` with other labels
    embedded: Path | None = None  # a folder with the mixtures' embeddings
    audible: bool = True  # false spares making the sound, for a model that reads only those embeddings

    @cached_property
    def first_parts(self) -> list[int]:
        counts = {str(split): count for split, count in self.settings.per_clip.items()}
        return [at for split, pool in self.clips.positions.items() for at in list(pool) * counts.get(split, 0)]

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        positions = {split: list(pool) for split, pool in self.clips.positions.items()}
        for position, first in enumerate(self.first_parts, len(self.clips)):
            positions[self.clips.clips[first].split].append(position)
        return positions

    @property
    def identity(self) -> dict[str, object] | None:
        """For the stages that depend on the mixtures."""
        return self.settings.model_dump() if self.first_parts else None

    def __len__(self) -> int:
        return len(self.clips) + len(self.first_parts)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        source, plain = self.clips if self.labelled is None else self.labelled, len(self.clips)
        if max(positions) < plain:
            return source[positions]
        return Batch.joined([source[[at]] if at < plain else self._mixture(source, at - plain) for at in positions])

    def _mixture(self, source: Dataset[Batch], number: int) -> Batch:
        rng, first = np.random.default_rng([self.seed, number]), self.first_parts[number]
        split, grid = self.clips.clips[first].split, self.clips.grid
        pool = self.clips.positions[split]
        parts = source[[first, pool[rng.integers(len(pool))]]]
        # Slowing down cuts some of the clip off, which could make a weak label untrue.
        speeds = self.settings.speed ** rng.uniform(0 if split == "weak" else -1, 1, 2)
        lengths = [scipy.fft.prev_fast_len(int(grid.samples / speed), real=True) for speed in speeds]
        starts = [int(rng.integers(length)) for length in lengths]
        centres = (np.arange(grid.frames) + 0.5) * grid.hop
        frames = np.stack([(centres + s) % n / n * grid.frames for s, n in zip(starts, lengths, strict=True)])

        def union(targets: Tensor) -> Tensor:
            return targets[[[0], [1]], frames.astype(int)].amax(0, keepdim=True)

        colours, levels = rng.uniform(-1, 1, (2, EQUALISER_POINTS)), rng.uniform(-LEVEL_DB, LEVEL_DB, 2)
        audio = torch.zeros_like(parts.audio[:1])
        if self.audible:
            sounds = map(_replayed, parts.audio.numpy(), lengths, starts, colours * self.settings.equaliser_db, levels)
            audio = torch.from_numpy(np.add(*sounds))[None]
            audio *= parts.audio.abs().max() / audio.abs().max().clamp_min(1e-10)
        strong, timed = union(parts.strong), self.clips.clips[first].recording.events is not None
        return parts.rows(slice(1))._replace(
            audio=audio,
            valid=union(parts.valid),
            strong=strong,
            weak=strong.amax(1) if timed else parts.weak.amax(0, keepdim=True),
            pseudo=None if parts.pseudo is None else union(parts.pseudo),
            embeddings=read_rows(self.embedded, "embeddings", [number]) if self.embedded else None,
        )


def _replayed(audio: np.ndarray, length: int, start: int, colour_db: np.ndarray, level_db: float) -> np.ndarray:
    """Equalised, resampled to `length` as by a tape, and looped from `start` for as long as it was before."""
    spectrum = scipy.fft.rfft(audio)
    pitch = np.log1p(np.linspace(0, 80, len(spectrum), dtype=np.float32))  # roughly the mel scale
    gains = 10 ** (np.interp(pitch, np.linspace(0, pitch[-1], len(colour_db)), colour_db).astype(np.float32) / 20)
    sound = np.resize(np.roll(scipy.fft.irfft(spectrum * gains, length), -start), len(audio))
    return sound * np.float32(10 ** (level_db / 20) / (sound.std() + 1e-10))
