"""The one store for arrays that belong to clips: embeddings, pseudo labels and frozen tokens."""

import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.errors import InputError

LEVELS = 255  # probabilities take one byte


class ClipArrays(Protocol):
    """An array for each clip, all of one shape."""

    def read(self, positions: Sequence[int]) -> Tensor:
        """The arrays of the clips at those positions, stacked."""


@dataclass(frozen=True)
class ShardedArrays:
    """The values of one field of `Batch`, in one file for each process that wrote them.

    Shard `s` of `n` holds clip `s` and every `n`-th after it.
    """

    folder: Path
    field: str

    def write(self, batches: Iterable[Tensor], clips: int, shard: int = 0, shards: int = 1) -> None:
        """Store one shard of `clips` clips. Its first batch shows how much room all of them need."""
        with self._file(shard).open("wb") as file:
            for batch in batches:
                rows = self._packed(batch).cpu().numpy()
                if not file.tell():
                    _require_room(self.folder, clips * math.prod(rows.shape[1:]) * rows.itemsize)
                    shape = (len(range(shard, clips, shards)), *rows.shape[1:])
                    header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(rows.tobytes())

    def read(self, positions: Sequence[int]) -> Tensor:
        """The arrays of the clips at those positions, stacked."""
        shards = len(self._files())
        # Mapped afresh for each batch: pages that were read do not pile up, and workers need no copy.
        mapped = {shard: np.load(self._file(shard), mmap_mode="r") for shard in {at % shards for at in positions}}
        return self._unpacked(torch.from_numpy(np.stack([mapped[at % shards][at // shards] for at in positions])))

    def delete(self) -> None:
        """Remove every shard."""
        for file in self._files():
            file.unlink()

    def _file(self, shard: int) -> Path:
        return self.folder / f"{self.field}-{shard}.npy"

    def _files(self) -> list[Path]:
        return list(self.folder.glob(f"{self.field}-*.npy"))

    def _packed(self, rows: Tensor) -> Tensor:
        return (rows * LEVELS).round().byte() if self.field == "pseudo" else rows.half()

    def _unpacked(self, rows: Tensor) -> Tensor:
        if self.field == "tokens":  # so large that widening them here would hold up a GPU
            return rows
        return rows / LEVELS if self.field == "pseudo" else rows.float()


def _require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > 0.95 * free:
        raise InputError(f"{folder}: this stage stores {size / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free.")


def fill_in(batch: Batch, arrays: Mapping[str, ClipArrays], positions: Sequence[int]) -> Batch:
    """The batch of the clips at `positions`, with each field that `arrays` names read from its store."""
    return batch._replace(**{field: store.read(positions) for field, store in arrays.items()})


@dataclass(frozen=True)
class WithArrays(Dataset[Batch]):
    """Any dataset, with more fields from stores that have a row for each of its positions."""

    clips: Dataset[Batch]
    arrays: Mapping[str, ClipArrays]

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        return fill_in(self.clips[positions], self.arrays, positions)
