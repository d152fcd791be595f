"""The baseline's HDF5 embeddings: one file a split, with `filenames` and `frame_embeddings[clips,D,S]`."""

from pathlib import Path

import h5py
import numpy as np

from pmam_plugin.audio.decoding import clip_id
from pmam_plugin.corpus.reading import SPARE_TAIL, Corpus
from pmam_plugin.errors import InputError, some_of

FILE_NAMES = {
    "strong": "strong_train",
    "synth": "synth_train",
    "weak": "weak_train",
    "unlabeled": "unlabeled_train",
    "maestro": "maestro_real_train",
    "maestro_val": "maestro_real_train",
    "synth_val": "synth_val",
    "test": "devtest",
    "maestro_test": "maestro_real_dev",
    "eval": "eval",
}


class StoredEmbeddings:
    """Finds every recording of a corpus in those files, or says which are not there."""

    def __init__(self, folder: Path, corpus: Corpus, width: int) -> None:
        self.files = {split: folder / f"{FILE_NAMES[split]}.hdf5" for split in corpus.splits}
        self.places: dict[Path, tuple[Path, int]] = {}
        for split, path in self.files.items():
            rows, recordings = _index(path, width), corpus.splits[split].recordings
            if absent := [r.id for r in recordings if r.id not in rows]:
                raise InputError(f"{path}: has no embeddings for {some_of(absent)}.")
            if long := [r.id for r in recordings if r.duration > corpus.clip_seconds * (1 + SPARE_TAIL)]:
                raise InputError(f"{path}: covers {corpus.clip_seconds:g} s a clip, but {some_of(long)} last longer.")
            self.places |= {r.path: (path, rows[r.id]) for r in recordings}

    def read(self, audio: Path) -> np.ndarray:
        """`[S,D]`. The file is opened each time, as HDF5 handles do not survive a data worker's fork."""
        path, row = self.places[audio]
        with h5py.File(path) as file:
            return file["frame_embeddings"][row].T.astype(np.float32, copy=False)

    def stamp(self, split: str) -> tuple[int, int]:
        """These files are too large to digest at every start."""
        status = self.files[split].stat()
        return status.st_size, status.st_mtime_ns


def _index(path: Path, width: int) -> dict[str, int]:
    try:
        with h5py.File(path) as file:
            names, stored_width = file["filenames"].asstr("utf-8")[:], file["frame_embeddings"].shape[1]
    except (OSError, KeyError) as error:
        raise InputError(f"{path}: missing, or not one of the baseline's embedding files ({error}).") from error
    if stored_width != width:
        raise InputError(f"{path}: its embeddings are {stored_width} wide, and the model's {width}.")
    return {clip_id(name): row for row, name in enumerate(names)}
