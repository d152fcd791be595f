"""The baseline's HDF5 embeddings: one file a split, with `filenames` and `frame_embeddings[clips,D,S]`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from pmam_plugin.audio.finding import clip_id
from pmam_plugin.corpus.corpus import Corpus, Recording
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.data.clips import SPARE_TAIL
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import file_stamp


def embeddings_file(folder: Path, split: str) -> Path:
    """Where the baseline looks for a split's embeddings."""
    return folder / f"{kind_of(split).embeddings_name}.hdf5"


def require_single_clips(recordings: Iterable[Recording], clip_seconds: float, file: Path) -> None:
    """These files have one row a recording, which covers one clip."""
    if long := [r.path.name for r in recordings if r.duration > clip_seconds * (1 + SPARE_TAIL)]:
        raise InputError(f"{file}: covers {clip_seconds:g} s a clip, but {some_of(long)} last longer.")


@dataclass(frozen=True)
class Hdf5Arrays:
    """Rows of those files, as `ClipArrays`."""

    rows: Sequence[tuple[Path, int]]

    def read(self, positions: Sequence[int]) -> Tensor:
        """`[B,S,D]`. The files are opened each time, as HDF5 handles do not survive a data worker's fork."""
        embeddings = []
        for path, row in (self.rows[position] for position in positions):
            with h5py.File(path) as file:
                embeddings.append(file["frame_embeddings"][row].T)
        return torch.from_numpy(np.stack(embeddings, dtype=np.float32))


class EmbeddingFiles:
    """Finds every recording of a corpus in those files, or says which are not there."""

    def __init__(self, folder: Path, corpus: Corpus, width: int) -> None:
        self.folder = folder
        self.rows: dict[Path, tuple[Path, int]] = {}
        for name, split in corpus.splits.items():
            file = embeddings_file(folder, name)
            rows = _index(file, width)
            if absent := [r.id for r in split.recordings if r.id not in rows]:
                raise InputError(f"{file}: has no embeddings for {some_of(absent)}.")
            require_single_clips(split.recordings, corpus.clip_seconds, file)
            self.rows |= {r.path: (file, rows[r.id]) for r in split.recordings}

    def arrays_of(self, recordings: Iterable[Recording]) -> Hdf5Arrays:
        """With a position for each of those recordings."""
        return Hdf5Arrays([self.rows[recording.path] for recording in recordings])

    def stamp(self, split: str) -> list[int]:
        """The size and date of a split's file, which is too large to digest at every start."""
        return file_stamp(embeddings_file(self.folder, split))


def _index(path: Path, width: int) -> dict[str, int]:
    try:
        with h5py.File(path) as file:
            names = file["filenames"].asstr("utf-8")[:]
            stored_width = file["frame_embeddings"].shape[1]
    except (OSError, KeyError) as error:
        raise InputError(f"{path}: missing, or not one of the baseline's embedding files ({error}).") from error
    if stored_width != width:
        raise InputError(f"{path}: its embeddings are {stored_width} wide, and the model's {width}.")
    return {clip_id(name): row for row, name in enumerate(names)}
