"""Training clips that are made afresh for every step: crops around events, varied, and mixed in the power domain."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips

Item = TypeVar("Item")

DRAWS = 100_000  # positions for each pool, each of which is another crop
AROUND_EVENTS = 0.85  # share of the crops; the others come from anywhere
MIXED = 0.7  # share of the crops that get a second part
PARTNERS_AROUND_EVENTS = 0.5
LEVEL_DB = 10.0  # the second part is up to this much louder or quieter than the first
EQUALISER_POINTS = 6
WHOLE_RECORDING = 1.3  # one that is no longer than this many crops is looped from a random point instead of cropped
INDEXED_AT_A_TIME = 64  # clips


class MelScale(NamedTuple):
    """What `Crops` needs of a front end."""

    compute: Callable[[Tensor], Tensor]  # `audio[B,N]` to `mel[B,M,bands]`, on the CPU
    per_db: float  # how far the mel rises for one decibel
    centres: np.ndarray  # of its bands, in hertz


class Moment(NamedTuple):
    """A frame, counted from the start of the clip at `position`."""

    position: int
    frame: int


@dataclass(frozen=True, eq=False)
class Crops(Dataset[Batch]):
    """Each position is one random crop, which follows from it and the seed alone. Batches hold `mel` and no audio.

    Every class is drawn equally often, however rare it is, and so is every recording that holds it.

    Args:
        clips: The training clips, with their labels.
        pools: By name, the positions of the clips that a pool's crops come from.
        mel: The front end.
        settings: How far pitch, tempo and timbre are varied.
        seed: With a position, it decides a crop.
        seeks_events: False draws from anywhere, and reads no label to do so.
    """

    clips: Clips
    pools: Mapping[str, Sequence[int]]
    mel: MelScale
    settings: MixtureSettings
    seed: int
    seeks_events: bool = True

    @property
    def positions(self) -> dict[str, range]:
        """Those of each pool's crops."""
        return {name: range(number * DRAWS, (number + 1) * DRAWS) for number, name in enumerate(self.pools)}

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        return Batch.joined([self._crop(position) for position in positions])

    def _crop(self, position: int) -> Batch:
        rng = np.random.default_rng([self.seed, position])
        pool = list(self.pools)[position // DRAWS]
        crop = self._part(rng, pool, AROUND_EVENTS)
        assert crop.mel is not None
        if rng.random() < MIXED:
            # A partner without frame targets would take the crop's own out of the loss.
            partners = [name for name in self.pools if self._events[name]] or [pool]
            partner = self._part(rng, _one_of(rng, partners), PARTNERS_AROUND_EVENTS)
            crop = mix(crop, partner, rng.triangular(-LEVEL_DB, 0, LEVEL_DB), self.mel.per_db)
        return crop

    def _part(self, rng: np.random.Generator, pool: str, around_events: float) -> Batch:
        """One row, at another tempo, pitch and timbre."""
        frames = self.clips.grid.frames
        tempo, pitch = self.settings.speed ** rng.uniform(-1, 1, 2)
        if self._events[pool] and rng.random() < around_events:
            recordings = _one_of(rng, self._events[pool])
            moment = _one_of(rng, _one_of(rng, recordings))
        else:
            moment = Moment(_one_of(rng, self.pools[pool]), int(rng.integers(frames)))
        source, start = self._around(rng, moment, math.ceil(frames * tempo))
        length = int(source.valid.sum())
        mel = self.mel.compute(source.audio)
        played = source._replace(audio=source.audio[:, :0], mel=mel).map_sequences(
            lambda sequence: replay(sequence, source.valid.shape[1], length, start, tempo, frames)
        )
        assert played.mel is not None
        # A recording that is shorter than a clip is padded, as it will be in prediction.
        is_short = self.clips.frames_of(self.clips.clips[moment.position].recording) < frames
        valid = torch.arange(frames)[None] < (length / tempo if is_short else frames)
        gains_db = rng.uniform(-1, 1, EQUALISER_POINTS) * self.settings.equaliser_db
        mel = equalise(shift_pitch(played.mel, self.mel.centres, pitch), gains_db * self.mel.per_db)
        return _padded(_with_weak_from_frames(played)._replace(mel=mel), valid, self.mel.per_db)

    def _around(self, rng: np.random.Generator, moment: Moment, frames: int) -> tuple[Batch, int]:
        """A stretch of the recording that holds that moment, and the frame in it where a crop of `frames` starts."""
        clip = self.clips.clips[moment.position]
        total = self.clips.frames_of(clip.recording)
        start = clip.start + moment.frame - round(rng.uniform(0.1, 0.9) * frames)
        if total <= WHOLE_RECORDING * frames:
            whole = self.clips.stretch(moment.position, -clip.start, max(total, self.clips.grid.frames))
            return whole, start
        start = min(max(start, 0), total - frames)
        return self.clips.stretch(moment.position, start - clip.start, frames), 0

    @cached_property
    def _events(self) -> dict[str, list[list[list[Moment]]]]:
        """By pool, class and recording: a frame of that class in each clip that has one."""
        if not self.seeks_events:
            return {name: [] for name in self.pools}
        return {name: find_events(self.clips, positions, self.seed) for name, positions in self.pools.items()}


def find_events(clips: Clips, positions: Sequence[int], seed: int) -> list[list[list[Moment]]]:
    """For each class and each recording that holds it, one of its frames in each of those clips."""
    labels = replace(clips, reads_audio=False)
    rng = np.random.default_rng(seed)
    found: dict[int, dict[str, list[Moment]]] = defaultdict(dict)
    for first in range(0, len(positions), INDEXED_AT_A_TIME):
        group = positions[first : first + INDEXED_AT_A_TIME]
        batch = labels[group]
        active = ((batch.strong > 0.5) & batch.has_frame_targets[:, None, None]).numpy()
        for row, column in np.argwhere(active.any(1)):
            moment = Moment(group[row], int(rng.choice(np.flatnonzero(active[row, :, column]))))
            found[column].setdefault(clips.clips[moment.position].recording.id, []).append(moment)
    return [list(by_recording.values()) for by_recording in found.values()]


def replay(sequence: Tensor, total: int, length: int, start: int, tempo: float, frames: int) -> Tensor:
    """`frames` frames of `sequence[1,k*total,D]`, whose first `length` frames are looped from `start` at that tempo."""
    steps_a_frame = sequence.shape[1] // total
    played = (np.arange(frames * steps_a_frame) + 0.5) * tempo
    return sequence[:, (start * steps_a_frame + played.astype(int)) % (length * steps_a_frame)]


def shift_pitch(mel: Tensor, centres: np.ndarray, factor: float) -> Tensor:
    """`mel[...,bands]` with every frequency multiplied by `factor`."""
    bands = np.arange(len(centres))
    sources = np.interp(centres / factor, centres, bands)
    weights = (1 - np.abs(bands[:, None] - sources)).clip(0)
    return mel @ torch.from_numpy(weights).to(mel.dtype)


def equalise(mel: Tensor, gains: np.ndarray) -> Tensor:
    """Add a smooth curve through `gains`, which are spread evenly over the bands of `mel[...,bands]`."""
    curve = np.interp(np.linspace(0, 1, mel.shape[-1]), np.linspace(0, 1, len(gains)), gains)
    return mel + torch.from_numpy(curve).to(mel.dtype)


def mix(first: Batch, second: Batch, level_db: float, per_db: float) -> Batch:
    """The sum of two rows' powers, `second` at `level_db` above `first`, with the union of their labels."""
    assert first.mel is not None and second.mel is not None
    per_neper = per_db * 10 / math.log(10)
    gain = _level(first) - _level(second) + level_db * per_db
    mel = torch.logaddexp(first.mel / per_neper, (second.mel + gain) / per_neper) * per_neper
    strong = first.strong.maximum(second.strong)
    judged = _combined(torch.minimum, first.judged, second.judged)
    return first._replace(
        mel=mel,
        valid=first.valid | second.valid,
        strong=strong,
        weak=first.weak.maximum(second.weak),
        class_mask=first.class_mask & second.class_mask,
        has_strong=first.has_strong & second.has_strong,
        has_weak=first.has_weak & second.has_weak,
        pseudo=_combined(torch.maximum, first.pseudo, second.pseudo),
        judged=None if judged is None else judged.maximum(strong > 0),
        self_labelled=_combined(torch.logical_or, first.self_labelled, second.self_labelled),
        tagged_elsewhere=_combined(torch.maximum, first.tagged_elsewhere, second.tagged_elsewhere),
    )


def _one_of(rng: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[rng.integers(len(items))]


def _combined(
    combine: Callable[[Tensor, Tensor], Tensor], first: Tensor | None, second: Tensor | None
) -> Tensor | None:
    return None if first is None or second is None else combine(first, second)


def _valid_steps(valid: Tensor, mel: Tensor) -> Tensor:
    return valid.repeat_interleave(mel.shape[1] // valid.shape[1], 1)


def _level(row: Batch) -> Tensor:
    """The mean of the log power, which is near that of the background."""
    assert row.mel is not None
    sounding = row.mel[_valid_steps(row.valid, row.mel)]
    return sounding.mean()


def _with_weak_from_frames(row: Batch) -> Batch:
    """A crop of a strongly labelled recording has the classes that are in it. Tags stay the recording's."""
    weak = row.strong.amax(1).where(row.has_strong[:, None], row.weak)
    elsewhere = torch.zeros_like(weak) if row.tagged_elsewhere is None else row.tagged_elsewhere
    return row._replace(weak=weak, tagged_elsewhere=elsewhere)


def _padded(row: Batch, valid: Tensor, per_db: float) -> Batch:
    """With silence and no targets where it is not `valid`."""
    assert row.mel is not None
    mel = row.mel.where(_valid_steps(valid, row.mel)[..., None], row.mel.max() - 200 * per_db)
    return row._replace(
        mel=mel,
        valid=valid,
        strong=row.strong * valid[..., None],
        pseudo=None if row.pseudo is None else row.pseudo * valid[..., None],
    )
