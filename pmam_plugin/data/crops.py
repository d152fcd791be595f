"""Training clips that are made afresh for every step: crops around events, varied, and mixed in the power domain."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.mixtures import EQUALISER_POINTS, equaliser_curve

Item = TypeVar("Item")

DRAWS = 100_000  # positions for each pool, each of which is another crop
AROUND_EVENTS = 0.85  # share of the crops; the others come from anywhere
MIXED = 0.7  # share of the crops that get a second part
PARTNERS_AROUND_EVENTS = 0.5
LEVEL_DB = 8.0  # the second part is up to this much louder or quieter than the first
WHOLE_RECORDING = 1.3  # one that is no longer than this many crops is looped from a random point instead of cropped
INDEXED_AT_A_TIME = 64  # clips
SILENCE = 1e-24  # the power that stands for none
AUDIBLE = 1e-9  # of a crop's highest power


class MelScale(NamedTuple):
    """What `Crops` needs of a front end."""

    compute: Callable[[Tensor], Tensor]  # `audio[B,N]` to `mel[B,M,bands]`, on the CPU
    per_db: float  # how far the mel rises for one decibel
    centres: np.ndarray  # of its bands, in hertz

    def power_of(self, audio: Tensor) -> Tensor:
        """`audio[B,N]` to the bands' power `[B,M,bands]`."""
        return (self.compute(audio) * (math.log(10) / 10 / self.per_db)).exp()

    def mel_of(self, power: Tensor) -> Tensor:
        """Back to the front end's scale."""
        return power.clamp_min(SILENCE).log() * (10 * self.per_db / math.log(10))


class ClipFrame(NamedTuple):
    """A frame, counted from the start of the clip at `position`."""

    position: int
    frame: int


class Crop(NamedTuple):
    """One row of a batch, and its bands' power `[1,M,bands]`, which is 0 on padding."""

    row: Batch
    power: Tensor

    @property
    def background(self) -> Tensor:
        """The geometric mean of the power, which events raise little. Digital silence does not count."""
        peaks = self.power.amax(2)
        audible = self.power[peaks >= peaks.max() * AUDIBLE]
        return audible.clamp_min(peaks.max() * AUDIBLE).clamp_min(SILENCE).log().mean().exp()


EventFrames = list[list[list[ClipFrame]]]  # by class and by recording


@dataclass(eq=False)
class Crops(Dataset[Batch]):
    """Each position is one random crop, which follows from it and the seed alone. Batches hold `mel` and no audio.

    Every class is drawn equally often, however rare it is, and so is every recording that holds it.
    """

    clips: Clips
    pools: Mapping[str, Sequence[int]]  # by name, the positions of the clips that a pool's crops come from
    scale: MelScale
    settings: MixtureSettings  # how far pitch, tempo and timbre are varied
    seed: int
    seeks_events: bool = True  # false draws from anywhere, whatever the labels say

    def __post_init__(self) -> None:
        self.events = {
            name: find_events(self.clips, pool, self.seed) if self.seeks_events else []
            for name, pool in self.pools.items()
        }

    @property
    def positions(self) -> dict[str, range]:
        """Those of each pool's crops."""
        return {name: range(number * DRAWS, (number + 1) * DRAWS) for number, name in enumerate(self.pools)}

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        return Batch.joined([self._crop(position) for position in positions])

    def _crop(self, position: int) -> Batch:
        rng = np.random.default_rng([self.seed, position])
        pool = list(self.pools)[position // DRAWS]
        sound = self._part(rng, pool, AROUND_EVENTS)
        if rng.random() < MIXED:
            # A partner without frame targets would take the crop's own out of the loss.
            partners = [name for name in self.pools if self.events[name]] or [pool]
            partner = self._part(rng, _one_of(rng, partners), PARTNERS_AROUND_EVENTS)
            sound = mix(sound, partner, rng.triangular(-LEVEL_DB, 0, LEVEL_DB))
        # One curve for both parts, as two would often bury a faint event under its partner's noise.
        gains_db = rng.uniform(-1, 1, EQUALISER_POINTS) * self.settings.equaliser_db
        curve_db = equaliser_curve(gains_db, np.linspace(0, 1, len(self.scale.centres)))
        return sound.row._replace(mel=self.scale.mel_of(sound.power * torch.from_numpy(10 ** (curve_db / 10)).float()))

    def _part(self, rng: np.random.Generator, pool: str, around_events: float) -> Crop:
        """A crop of one recording, at another tempo and pitch."""
        frames = self.clips.grid.frames
        if self.events[pool] and rng.random() < around_events:
            by_recording = _one_of(rng, self.events[pool])
            centre = _one_of(rng, _one_of(rng, by_recording))
        else:
            centre = ClipFrame(_one_of(rng, self.pools[pool]), int(rng.integers(frames)))
        tempo, pitch = self.settings.speed ** rng.uniform(-1, 1, 2)

        clip = self.clips.clips[centre.position]
        recorded = self.clips.frames_of(clip.recording)
        wanted = math.ceil(frames * tempo)
        start = clip.start + centre.frame - round(rng.uniform(0.1, 0.9) * wanted)
        if recorded > WHOLE_RECORDING * wanted:
            start = min(max(start, 0), recorded - wanted)
            source = self.clips.stretch(centre.position, start - clip.start, wanted)
            start = 0
        else:
            source = self.clips.stretch(centre.position, -clip.start, max(recorded, frames))
        sound = replay(Crop(source, self.scale.power_of(source.audio)), start, tempo, frames)
        if recorded < frames:  # it will be padded in prediction too
            sound = cut_off(sound, math.ceil(recorded / tempo))
        return Crop(_with_own_weak_labels(sound.row), shift_pitch(sound.power, self.scale.centres, pitch))


def find_events(clips: Clips, positions: Sequence[int], seed: int) -> EventFrames:
    """For each class and each recording that holds it, one of its frames in each of those clips."""
    labels = replace(clips, reads_audio=False)
    rng = np.random.default_rng(seed)
    found: dict[int, dict[str, list[ClipFrame]]] = defaultdict(dict)
    for first in range(0, len(positions), INDEXED_AT_A_TIME):
        group = positions[first : first + INDEXED_AT_A_TIME]
        batch = labels[group]
        active = ((batch.strong > 0.5) & batch.has_frame_targets[:, None, None]).numpy()
        for row, column in np.argwhere(active.any(1)):
            centre = ClipFrame(group[row], int(rng.choice(np.flatnonzero(active[row, :, column]))))
            found[column].setdefault(clips.clips[centre.position].recording.id, []).append(centre)
    return [list(by_recording.values()) for by_recording in found.values()]


def replay(sound: Crop, start: int, tempo: float, frames: int) -> Crop:
    """`frames` frames of the sound and its labels, looped from frame `start` at that tempo, with no padding."""
    row = sound.row
    length = int(row.valid.sum())

    def played(sequence: Tensor) -> Tensor:
        steps_a_frame = sequence.shape[1] // row.valid.shape[1]
        elapsed = ((np.arange(frames * steps_a_frame) + 0.5) * tempo).astype(int)
        return sequence[:, (start * steps_a_frame + elapsed) % (length * steps_a_frame)]

    replayed = row.map_sequences(played)._replace(audio=row.audio[:, :0])
    return Crop(replayed, played(sound.power))


def cut_off(sound: Crop, frames: int) -> Crop:
    """With padding after that many frames."""
    row = sound.row
    valid = row.valid & (torch.arange(row.valid.shape[1]) < frames)
    kept = valid[..., None]
    pseudo = None if row.pseudo is None else row.pseudo * kept
    power = sound.power * kept.repeat_interleave(sound.power.shape[1] // valid.shape[1], 1)
    return Crop(row._replace(valid=valid, strong=row.strong * kept, pseudo=pseudo), power)


def shift_pitch(power: Tensor, centres: np.ndarray, factor: float) -> Tensor:
    """`power[...,bands]` with every frequency multiplied by `factor`."""
    bands = np.arange(len(centres))
    sources = np.interp(centres / factor, centres, bands)
    weights = (1 - np.abs(bands[:, None] - sources)).clip(0)
    return power @ torch.from_numpy(weights).to(power.dtype)


def mix(first: Crop, second: Crop, level_db: float) -> Crop:
    """Their sum, with `second`'s background `level_db` above `first`'s, and with the union of their labels."""
    gain = first.background / second.background * 10 ** (level_db / 10)
    return Crop(first.row.with_labels_of(second.row), first.power + gain * second.power)


def _one_of(rng: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def _with_own_weak_labels(row: Batch) -> Batch:
    """A crop of a strongly labelled recording has the classes that are in it. Tags stay the recording's."""
    weak = row.strong.amax(1).where(row.has_strong[:, None], row.weak)
    # Stretches of some lengths lack this field, and all rows of a batch need the same fields.
    elsewhere = torch.zeros_like(weak) if row.tagged_elsewhere is None else row.tagged_elsewhere
    return row._replace(weak=weak, tagged_elsewhere=elsewhere)
