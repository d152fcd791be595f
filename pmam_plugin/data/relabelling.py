"""The same clips with other labels, for two-stage training."""

from collections.abc import Mapping, Sequence

import torch
from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch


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
