"""Writing the baseline's HDF5 embeddings, from any backbone."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import BackboneSettings
from pmam_plugin.config.run_settings import RuntimeSettings
from pmam_plugin.corpus.reading import SPARE_TAIL, Recording, load_corpus
from pmam_plugin.data.hdf5 import FILE_NAMES
from pmam_plugin.errors import InputError
from pmam_plugin.files import replacing
from pmam_plugin.hardware import autocast
from pmam_plugin.models.backbones import Backbone, load_backbone
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.training.processes import Cluster

WEAK_VALIDATION = "weak_val"  # the baseline looks for the weak clips under a second name


def embed(
    settings: BackboneSettings, data_file: Path, out: Path, runtime: RuntimeSettings, *, evaluation: bool = False
) -> list[Path]:
    """One file for each split, or for the evaluation set alone."""
    cluster = Cluster(runtime)
    corpus = cluster.on_main(lambda: load_corpus(data_file, only=["eval"] if evaluation else None))
    files: dict[Path, list[Recording]] = {}
    for name, split in corpus.splits.items():
        files.setdefault(out / f"{FILE_NAMES[name]}.hdf5", []).extend(split.recordings)
    for path, recordings in files.items():
        if path.exists():
            raise InputError(f"{path}: is there already. Choose another folder, or delete it.")
        for long in (r for r in recordings if r.duration > corpus.clip_seconds * (1 + SPARE_TAIL)):
            raise InputError(
                f"{long.path}: lasts {long.duration:.1f} s; these files hold {corpus.clip_seconds:g} s a clip."
            )
    backbone = load_backbone(settings).to(cluster.device).eval()
    backbone.check_clip_length(corpus.clip_seconds)
    data = LoadedCorpus.convert(corpus, backbone, cluster, None)
    for path, recordings in files.items():
        _write(path, recordings, backbone, data)
    if "weak" in corpus.splits:
        cluster.on_main(lambda: _link(out / f"{WEAK_VALIDATION}.hdf5", f"{FILE_NAMES['weak']}.hdf5"))
    return list(files)


@torch.no_grad()
def _write(path: Path, recordings: list[Recording], backbone: Backbone, data: LoadedCorpus) -> None:
    """The processes take turns at the clips of each batch, and the main one writes."""
    cluster, rate = data.cluster, backbone.front_end.sample_rate
    grid, size = (
        FrameGrid(rate, round(data.corpus.clip_seconds * rate), 1),
        cluster.inference_batch * cluster.world,
    )

    def embeddings_of(group: list[Recording]) -> np.ndarray:
        audio = [grid.pad(data.audio[r.path].read(0, grid.samples))[0] for r in cluster.share_of(group)]
        with autocast(cluster.precision, cluster.device):
            own: Any = (
                backbone.embed(torch.from_numpy(np.stack(audio)).to(cluster.device)).float().cpu() if audio else []
            )
        return np.stack(cluster.in_order(list(own))).swapaxes(1, 2)

    starts = cluster.progress(range(0, len(recordings), size), path.name)
    batches = ((start, embeddings_of(recordings[start : start + size])) for start in starts)
    if not cluster.is_main:
        for _ in batches:
            pass
        return
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        file["filenames"] = [recording.id for recording in recordings]
        for start, frames in batches:
            for name, values in (("frame_embeddings", frames), ("global_embeddings", frames.mean(2))):
                dataset = file.require_dataset(name, (len(recordings), *values.shape[1:]), np.float32)
                dataset[start : start + len(values)] = values


def _link(path: Path, target: str) -> None:
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        for name in ("filenames", "frame_embeddings", "global_embeddings"):
            file[name] = h5py.ExternalLink(target, name)
