"""Soft pseudo labels on disk: one byte for each frame and prototype, in one file for each process that wrote them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.errors import TrainingError

LEVELS = 255


def write_pseudo_labels(folder: Path, shard: int, shape: tuple[int, int, int], posteriors: Iterable[Tensor]) -> Tensor:
    """Store batches `[B,T,K]` that add up to `shape`. Returns how many frames each prototype holds."""
    frames = torch.zeros(shape[2], dtype=torch.float64)
    with (folder / f"pseudo-labels-{shard}.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for batch in posteriors:
            file.write((batch * LEVELS).round().byte().cpu().numpy().tobytes())
            frames += batch.sum((0, 1)).cpu()
    return frames


def count_alive(usage: Sequence[float]) -> int:
    """Prototypes with at least a tenth of an even share of the frames. Too few of them is a collapse."""
    alive = sum(share >= 0.1 / len(usage) for share in usage)
    if alive < max(2, len(usage) // 10):
        raise TrainingError(
            f"The prototypes collapsed: {alive} of {len(usage)} are alive, and one holds {max(usage):.0%} of the "
            "frames. Check that the audio is not mostly digital silence; after the first round, lower pretrain.rate."
        )
    return alive


class PseudoLabelledClips(Dataset[Batch]):
    """Clips whose batches carry the pseudo labels in `folder`. Clip i is in shard i modulo their number."""

    def __init__(self, clips: Clips, folder: Path) -> None:
        self.clips, self.folder = clips, folder
        self.shards = len(list(folder.glob("pseudo-labels-*.npy")))

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        # Mapped afresh for each batch: pages that were read do not pile up, and workers need no copy.
        places = [divmod(position, self.shards) for position in positions]
        files = {shard: np.load(self.folder / f"pseudo-labels-{shard}.npy", mmap_mode="r") for _, shard in places}
        labels = np.stack([files[shard][row] for row, shard in places])
        return self.clips[positions]._replace(pseudo=torch.from_numpy(labels) / LEVELS)
