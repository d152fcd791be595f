"""Writing the baseline's HDF5 embeddings, from any backbone."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import BackboneSettings
from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.corpus.corpus import Corpus, Recording
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.hdf5 import embeddings_file, require_single_clips
from pmam_plugin.errors import InputError
from pmam_plugin.files import replacing
from pmam_plugin.hardware import autocast
from pmam_plugin.models.backbones import Backbone, load_backbone
from pmam_plugin.pipeline.context import convert_audio
from pmam_plugin.training.cluster.processes import Cluster

WEAK_VALIDATION = "weak_val.hdf5"  # the baseline looks for the weak clips under a second name


def embed(
    settings: BackboneSettings,
    data_file: str | Path,
    out: str | Path,
    runtime: RuntimeSettings,
    *,
    evaluation: bool = False,
) -> list[Path]:
    """Write a backbone's frame embeddings as the baseline reads them, and return the files.

    Args:
        settings: The backbone and its weights.
        data_file: A YAML file with the baseline's `data:` block.
        out: Gets one file for each split.
        runtime: Devices and precision.
        evaluation: Embed the evaluation set instead of the other splits.
    """
    with Cluster(runtime).working() as cluster:
        return _embed(settings, Path(data_file), Path(out), cluster, evaluation)


def _embed(settings: BackboneSettings, data_file: Path, out: Path, cluster: Cluster, evaluation: bool) -> list[Path]:
    corpus = cluster.on_main(partial(load_corpus, data_file, only=["eval"] if evaluation else None))
    files = cluster.on_main(partial(_plan_files, corpus, out))
    backbone = load_backbone(settings).to(cluster.device).eval()
    backbone.check_clip_length(corpus.clip_seconds)
    sample_rate = backbone.front_end.sample_rate
    grid = FrameGrid(sample_rate, round(corpus.clip_seconds * sample_rate), 1)
    audio = convert_audio(corpus, sample_rate, cluster)
    for path, recordings in files.items():
        batches = _embeddings(backbone, [audio[recording.path] for recording in recordings], grid, cluster, path.name)
        if cluster.is_main:
            _write(path, [recording.id for recording in recordings], batches)
        else:
            deque(batches, maxlen=0)  # the main process needs this one's share of each
    if "weak" in corpus.splits:
        cluster.on_main(partial(_link, out / WEAK_VALIDATION, embeddings_file(out, "weak").name))
    return list(files)


def _plan_files(corpus: Corpus, out: Path) -> dict[Path, list[Recording]]:
    files: dict[Path, list[Recording]] = {}
    for name, split in corpus.splits.items():
        path = embeddings_file(out, name)
        if path.exists():
            raise InputError(f"{path}: is there already. Choose another folder, or delete it.")
        require_single_clips(split.recordings, corpus.clip_seconds, path)
        files.setdefault(path, []).extend(split.recordings)
    return files


@torch.no_grad()
def _embeddings(
    backbone: Backbone, sounds: Sequence[CachedAudio], grid: FrameGrid, cluster: Cluster, label: str
) -> Iterator[np.ndarray]:
    """Batches `[B,D,S]`, in order. The processes take turns at the clips of each."""
    size = cluster.inference_batch * cluster.world
    for start in cluster.progress(range(0, len(sounds), size), label):
        audio = [grid.pad(sound.read(0, grid.samples))[0] for sound in cluster.share_of(sounds[start : start + size])]
        own = []
        if audio:
            with autocast(cluster.precision, cluster.device):
                own = list(backbone.embed(torch.from_numpy(np.stack(audio)).to(cluster.device)).float().cpu().numpy())
        yield np.stack(cluster.in_order(own)).swapaxes(1, 2)


def _write(path: Path, names: list[str], batches: Iterable[np.ndarray]) -> None:
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        file["filenames"] = names
        start = 0
        for frames in batches:
            for name, values in (("frame_embeddings", frames), ("global_embeddings", frames.mean(2))):
                dataset = file.require_dataset(name, (len(names), *values.shape[1:]), np.float32)
                dataset[start : start + len(values)] = values
            start += len(frames)


def _link(path: Path, target: str) -> None:
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        for name in ("filenames", "frame_embeddings", "global_embeddings"):
            file[name] = h5py.ExternalLink(target, name)
