"""Recordings cut into training clips, and clips gathered into batches."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus.corpus import Corpus, Recording
from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ClipArrays, fill_in
from pmam_plugin.data.multiple_instance import chance_of_a_tag_from_elsewhere, tag_shares

SPARE_TAIL = 0.1  # share of a clip's length that may be left off the end of a training recording
Relabelling = Callable[[Batch, Sequence[int]], Batch]  # takes a batch and the positions of its clips


class Clip(NamedTuple):
    """Where a clip comes from."""

    split: str
    recording: Recording
    start: int  # in frames


def clip_starts(recorded: int, frames: int) -> range:
    """Where the clips of that many `frames` start, in a recording of `recorded` frames."""
    return range(0, max(recorded - int(SPARE_TAIL * frames), 1), frames)


class FrameLabels:
    """A recording's strong labels as frame targets. `columns` gives each class's place on the last axis."""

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
        judged_for = [stretch for stretch in recording.judged_for if stretch.label in columns]
        self.judged_spans = np.array([grid.span(*stretch[:2]) for stretch in judged_for], int).reshape(-1, 2)
        self.judged_columns = [columns[stretch.label] for stretch in judged_for]

    def targets(self, start: int, frames: int) -> np.ndarray:
        """`[frames,C]`: the confidence of each class, from frame `start` on."""
        targets = np.zeros((frames, len(self.columns)), np.float32)
        for number, inside in _within(self.event_spans, start, frames).items():
            event = self.events[number]
            active = targets[inside, self.columns[event.label]]
            np.maximum(active, event.confidence, out=active)
        return targets

    def judged(self, start: int, frames: int) -> np.ndarray:
        """`[frames,C]`: 1 where the targets are known, as they always are during a class's own events."""
        judged = np.ones((frames, len(self.columns)), np.float32)
        for inside in _within(self.unjudged_spans, start, frames).values():
            judged[inside] = 0
        for number, inside in _within(self.judged_spans, start, frames).items():
            judged[inside, self.judged_columns[number]] = 1
        return np.maximum(judged, self.targets(start, frames) > 0)


def _within(spans: np.ndarray, start: int, frames: int) -> dict[int, slice]:
    """By its number, the part of each span that lies in those frames, counted from `start`."""
    clipped = (spans - start).clip(0, frames)
    return {number: slice(*clipped[number]) for number in np.flatnonzero(clipped[:, 0] < clipped[:, 1]).tolist()}


@dataclass(frozen=True, eq=False)
class Clips(Dataset[Batch]):
    """Every clip of some splits, in order. Index it with a list of positions to get their `Batch`."""

    corpus: Corpus
    audio: Mapping[Path, CachedAudio]
    grid: FrameGrid
    splits: Sequence[str] = TRAINING_SPLITS
    arrays: Mapping[str, ClipArrays] = field(default_factory=dict)  # by the field of `Batch` that each fills
    relabelling: Relabelling | None = None
    # For the positions of long tagged recordings, `[C]`: the tags that were found in that clip.
    witnesses: Mapping[int, np.ndarray] = field(default_factory=dict)
    round_offsets_up: bool = False  # see the setting of that name
    reads_audio: bool = True  # false gives `audio[B,0]`, for a model that takes only stored embeddings

    def with_arrays(self, **arrays: ClipArrays) -> "Clips":
        """The same clips, whose batches carry these fields too."""
        return replace(self, arrays={**self.arrays, **arrays})

    def relabelled(self, relabelling: Relabelling) -> "Clips":
        """The same clips, with other labels."""
        return replace(self, relabelling=relabelling)

    @cached_property
    def clips(self) -> list[Clip]:
        """By position. A recording's clips follow one another."""
        return [
            Clip(split, recording, start)
            for split, recordings in self._recordings.items()
            for recording in recordings
            for start in self._starts(recording, self.grid.frames)
        ]

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """The pool of each split, from which batches are drawn."""
        pools = defaultdict(list)
        for position, clip in enumerate(self.clips):
            pools[self.pool_of(clip)].append(position)
        return {split: pools[split] for split in self.splits if split in pools}

    def pool_of(self, clip: Clip) -> str:
        """Its split, except that a clip of which nothing was judged trains as an unlabelled one."""
        is_blank = clip.recording.events is not None and not self._has_strong(clip, self.grid.frames)
        return "unlabeled" if is_blank and "unlabeled" in self.splits else clip.split

    def frames_of(self, recording: Recording) -> int:
        """A recording's length."""
        return self.grid.frames_covering(self.audio[recording.path].samples)

    def seconds_in_file(self, recording: Recording, frame: int) -> float:
        """When a frame starts."""
        return recording.time_in_file(frame * self.grid.hop / self.grid.sample_rate)

    @property
    def splits_tagged_recordings(self) -> bool:
        """Whether some recording with tags gives several clips."""
        return self._cuts_tagged(self.grid.frames)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        batch = self._batch([self.clips[position] for position in positions], positions, self.grid.frames)
        return self._relabel(fill_in(batch, self.arrays, positions), positions)

    def stretch(self, position: int, offset: int, frames: int) -> Batch:
        """One row of any length, from anywhere in a recording. It has the stored pseudo labels, but no embeddings.

        It starts `offset` frames after the clip at `position` does, and may run on into that recording's next clips.
        """
        clip = self.clips[position]
        batch = self._batch([clip._replace(start=clip.start + offset)], [position], frames)
        if "pseudo" in self.arrays:
            pseudo = self._pseudo_labels(position, offset, frames)
            is_stored = torch.arange(frames) < len(pseudo)  # a recording's spare tail is in no clip
            padded = F.pad(pseudo, (0, 0, 0, frames - len(pseudo)))
            batch = batch._replace(pseudo=padded[None], valid=batch.valid & is_stored)
        return self._relabel(batch, [position])

    def _pseudo_labels(self, position: int, offset: int, frames: int) -> Tensor:
        clip, length = self.clips[position], self.grid.frames
        first_position = position - clip.start // length
        count = len(self._starts(clip.recording, length))
        start = clip.start + offset
        first = min(start // length, count - 1)
        stop = min(-(-(start + frames) // length), count)
        joined = self.arrays["pseudo"].read(range(first_position + first, first_position + stop)).flatten(0, 1)
        return joined[start - first * length :][:frames]

    def _relabel(self, batch: Batch, positions: Sequence[int]) -> Batch:
        return self.relabelling(batch, positions) if self.relabelling else batch

    def _batch(self, clips: Sequence[Clip], positions: Sequence[int], frames: int) -> Batch:
        valid = np.stack([np.arange(frames) < self.frames_of(clip.recording) - clip.start for clip in clips])
        strong = np.stack([self._labels_of(clip).targets(clip.start, frames) for clip in clips]) * valid[..., None]
        weak = strong.max(1, initial=0)
        for row, clip in enumerate(clips):
            weak[row, [self._columns[tag] for tag in clip.recording.tags or ()]] = 1
        has_strong = torch.tensor([self._has_strong(clip, frames) for clip in clips])
        batch = Batch(
            audio=torch.from_numpy(np.stack([self._sound(clip, frames) for clip in clips])),
            valid=torch.from_numpy(valid),
            strong=torch.from_numpy(strong),
            weak=torch.from_numpy(weak),
            class_mask=torch.tensor([self._class_masks[clip.split] for clip in clips], dtype=torch.bool),
            has_strong=has_strong,
            has_weak=has_strong | torch.tensor([clip.recording.tags is not None for clip in clips]),
        )
        # Either every batch has an optional field or none has, so that any two can be joined.
        if self._has_unjudged:
            judged = np.stack([self._labels_of(clip).judged(clip.start, frames) for clip in clips])
            batch = batch._replace(judged=torch.from_numpy(np.maximum(judged, ~valid[..., None])))
        if self._cuts_tagged(frames):
            chances = [self._tagged_elsewhere(clip, at, frames) for clip, at in zip(clips, positions, strict=True)]
            batch = batch._replace(tagged_elsewhere=torch.from_numpy(np.stack(chances)))
        return batch

    def _sound(self, clip: Clip, frames: int) -> np.ndarray:
        if not self.reads_audio:
            return np.zeros(0, np.float32)
        start, samples = clip.start * self.grid.hop, frames * self.grid.hop
        sound = self.audio[clip.recording.path].read(start, start + samples)
        return np.pad(sound, (0, samples - len(sound)))

    def _has_strong(self, clip: Clip, frames: int) -> bool:
        if clip.recording.events is None or not clip.recording.unjudged:
            return clip.recording.events is not None
        # The last frame of a recording may be too short for an unjudged stretch to cover its centre.
        whole_frames = self.audio[clip.recording.path].samples // self.grid.hop - clip.start
        return bool(self._labels_of(clip).judged(clip.start, max(min(frames, whole_frames), 1)).any())

    def _tagged_elsewhere(self, clip: Clip, position: int, frames: int) -> np.ndarray:
        if clip.recording.tags is None:
            return np.zeros_like(self._tag_shares)
        if position not in self.witnesses:
            return chance_of_a_tag_from_elsewhere(self._tag_shares, len(self._starts(clip.recording, frames)))
        within_clip = chance_of_a_tag_from_elsewhere(self._tag_shares, max(self.grid.frames // frames, 1))
        is_unknown = np.isin(self.corpus.classes, clip.recording.tags) & ~self.witnesses[position]
        return np.maximum(within_clip, is_unknown)

    def _cuts_tagged(self, frames: int) -> bool:
        return self._longest_tagged is not None and len(self._starts(self._longest_tagged, frames)) > 1

    def _starts(self, recording: Recording, frames: int) -> range:
        return clip_starts(self.frames_of(recording), frames)

    def _labels_of(self, clip: Clip) -> FrameLabels:
        return self._labels[clip.split, clip.recording.id]

    @cached_property
    def _recordings(self) -> dict[str, Sequence[Recording]]:
        return {split: self.corpus.splits[split].recordings for split in self.splits if split in self.corpus.splits}

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.corpus.classes)}

    @cached_property
    def _class_masks(self) -> dict[str, list[bool]]:
        return {split: self.corpus.annotated(split) for split in self._recordings}

    @cached_property
    def _labels(self) -> dict[tuple[str, str], FrameLabels]:
        return {
            (split, recording.id): FrameLabels(recording, self.grid, self._columns, self.round_offsets_up)
            for split, recordings in self._recordings.items()
            for recording in recordings
        }

    @cached_property
    def _has_unjudged(self) -> bool:
        return any(recording.unjudged for recordings in self._recordings.values() for recording in recordings)

    @cached_property
    def _tagged(self) -> list[Recording]:
        return [r for recordings in self._recordings.values() for r in recordings if r.tags is not None]

    @cached_property
    def _longest_tagged(self) -> Recording | None:
        return max(self._tagged, key=self.frames_of, default=None)

    @cached_property
    def _tag_shares(self) -> np.ndarray:
        return tag_shares(self._tagged, self.corpus.classes)
