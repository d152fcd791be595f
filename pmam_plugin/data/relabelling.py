"""The same clips with other labels, for two-stage training and self-training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import read_rows


class Weakified(Dataset[Batch]):
    """Strong labels without their times."""

    def __init__(self, clips: Dataset[Batch]) -> None:
        self.clips = clips

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        batch = self.clips[positions]
        return batch._replace(has_strong=torch.zeros_like(batch.has_strong))


class Tagged(Dataset[Batch]):
    """The clips at the positions in `tags` get those classes, by column, as weak labels."""

    def __init__(self, clips: Dataset[Batch], tags: Mapping[int, list[int]]) -> None:
        self.clips, self.tags = clips, tags

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        batch = self.clips[positions]
        for row, position in enumerate(positions):
            if position in self.tags:
                batch.has_weak[row], batch.weak[row, self.tags[position]] = True, 1
        return batch


class SelfLabelled(Dataset[Batch]):
    """Clips without strong labels get the frame scores in `folder`, for the classes that their weak labels allow."""

    def __init__(self, clips: Dataset[Batch], folder: Path) -> None:
        self.clips, self.folder = clips, folder

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        batch = self.clips[positions]
        allowed = batch.weak.where(batch.has_weak[:, None], 1)[:, None] * batch.valid[..., None]
        guessed = read_rows(self.folder, "pseudo", positions) * allowed
        return batch._replace(
            strong=batch.strong.where(batch.has_strong[:, None, None], guessed),
            has_strong=torch.ones_like(batch.has_strong),
        )
