"""An array for every training clip, on disk: one file for each process that wrote them."""

import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.errors import InputError

LEVELS = 255  # probabilities take one byte


def write_shard(folder: Path, field: str, shard: int, shards: int, clips: int, batches: Iterable[Tensor]) -> None:
    """Store `batches`, which hold clip `shard` and every `shards`-th after it. The first shows the room needed."""
    with (folder / f"{field}-{shard}.npy").open("wb") as file:
        for batch in batches:
            rows = ((batch * LEVELS).round().byte() if field == "pseudo" else batch.half()).cpu().numpy()
            if not file.tell():
                _require_room(folder, clips * math.prod(rows.shape[1:]) * rows.itemsize)
                shape = (len(range(shard, clips, shards)), *rows.shape[1:])
                header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(rows.tobytes())


def _require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > 0.95 * free:
        raise InputError(f"{folder}: this stage stores {size / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free.")


def read_rows(folder: Path, field: str, positions: Sequence[int]) -> Tensor:
    shards = len(list(folder.glob(f"{field}-*.npy")))
    places = [divmod(position, shards) for position in positions]
    # Mapped afresh for each batch: pages that were read do not pile up, and workers need no copy.
    files = {shard: np.load(folder / f"{field}-{shard}.npy", mmap_mode="r") for shard in {shard for _, shard in places}}
    rows = torch.from_numpy(np.stack([files[shard][row] for row, shard in places]))
    if field == "tokens":  # so large that widening them here would hold up a GPU
        return rows
    return rows / LEVELS if field == "pseudo" else rows.float()


class WithStored(Dataset[Batch]):
    """Clips whose batches carry one more field, from `folder`."""

    def __init__(self, clips: Dataset[Batch], folder: Path, field: str) -> None:
        self.clips, self.folder, self.field = clips, folder, field

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        return self.clips[positions]._replace(**{self.field: read_rows(self.folder, self.field, positions)})
