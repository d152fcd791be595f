"""Recordings cut into training clips, and clips gathered into batches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.corpus.reading import SPARE_TAIL, Corpus, Recording
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import read_rows
from pmam_plugin.data.hdf5 import StoredEmbeddings


class Clip(NamedTuple):
    split: str
    recording: Recording
    start: int  # in frames


class Clips(Dataset[Batch]):
    """Every training clip of a corpus. Index it with a list of positions to get their `Batch`."""

    def __init__(
        self,
        corpus: Corpus,
        audio: Mapping[Path, CachedAudio],
        grid: FrameGrid,
        stored: StoredEmbeddings | None = None,
        splits: Sequence[str] = TRAINING_SPLITS,
        embedded: Path | None = None,
    ) -> None:
        self.audio, self.grid, self.stored = audio, grid, stored
        self.columns = {name: column for column, name in enumerate(corpus.classes)}
        self.embedded = embedded  # a folder with every clip's embeddings, from `write_shard`
        self.clips: list[Clip] = []
        self.positions: dict[str, range] = {}
        self.class_masks: dict[str, list[bool]] = {}
        for split in (name for name in splits if name in corpus.splits):
            first = len(self.clips)
            for recording in corpus.splits[split].recordings:
                frames = grid.frames_covering(audio[recording.path].samples)
                starts = range(0, max(frames - int(SPARE_TAIL * grid.frames), 1), grid.frames)
                self.clips += [Clip(split, recording, start) for start in starts]
            self.positions[split] = range(first, len(self.clips))
            self.class_masks[split] = corpus.annotated(split)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        clips = [self.clips[position] for position in positions]
        audio, valid = (np.stack(rows) for rows in zip(*map(self._audio, clips), strict=True))
        strong = np.stack([self._strong(clip) for clip in clips]) * valid[..., None]
        weak = strong.max(1, initial=0)
        for row, clip in enumerate(clips):
            weak[row, [self.columns[tag] for tag in clip.recording.tags or ()]] = 1
        has_strong = torch.tensor([clip.recording.events is not None for clip in clips])
        return Batch(
            audio=torch.from_numpy(audio),
            valid=torch.from_numpy(valid),
            strong=torch.from_numpy(strong),
            weak=torch.from_numpy(weak),
            class_mask=torch.tensor([self.class_masks[clip.split] for clip in clips], dtype=torch.bool),
            has_strong=has_strong,
            has_weak=has_strong | torch.tensor([clip.recording.tags is not None for clip in clips]),
            embeddings=self._embeddings(positions),
        )

    def _embeddings(self, positions: Sequence[int]) -> torch.Tensor | None:
        if self.stored:
            return torch.from_numpy(np.stack([self.stored.read(self.clips[at].recording.path) for at in positions]))
        return read_rows(self.embedded, "embeddings", positions) if self.embedded else None

    def _audio(self, clip: Clip) -> tuple[np.ndarray, np.ndarray]:
        start = clip.start * self.grid.hop
        return self.grid.pad(self.audio[clip.recording.path].read(start, start + self.grid.samples))

    def _strong(self, clip: Clip) -> np.ndarray:
        targets = np.zeros((self.grid.frames, len(self.columns)), np.float32)
        for event in clip.recording.events or ():
            first, stop = (max(frame - clip.start, 0) for frame in self.grid.span(event.onset, event.offset))
            active = targets[first:stop, self.columns[event.label]]
            np.maximum(active, event.confidence, out=active)
        return targets
