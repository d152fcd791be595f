"""A corpus with its audio converted, and what stages need from it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.audio.cache import CachedAudio, cached_audio, default_cache_dir
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.corpus.reading import Corpus, Recording
from pmam_plugin.corpus.summary import describe_copies
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import WithStored, read_rows, write_shard
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.hdf5 import StoredEmbeddings
from pmam_plugin.data.sampling import loader
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.files import fingerprint
from pmam_plugin.hardware import autocast
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.training.processes import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedCorpus:
    corpus: Corpus
    audio: dict[Path, CachedAudio]
    cluster: Cluster
    stored: StoredEmbeddings | None
    rate: int
    embeddings: Path | None
    embedded: Mapping[tuple[str, ...], Path] = field(default_factory=dict)  # by splits, what this run's backbone gave

    @classmethod
    def convert(cls, corpus: Corpus, backbone: Backbone, cluster: Cluster, embeddings: Path | None) -> "LoadedCorpus":
        """Decodes every file that is not in the cache yet, so that a bad one is found before training."""
        embeddings, stored = embeddings or corpus.embeddings, None
        if backbone.reads_files:
            if not embeddings:
                raise InputError(
                    "This model reads stored embeddings. Name their folder with embeddings=FOLDER (`pmam embed` writes "
                    "them), or train with a backbone: model.backbone.name=beats model.backbone.weights=FILE."
                )
            stored = StoredEmbeddings(embeddings, corpus, backbone.width)
        rate = backbone.front_end.sample_rate
        cache = cluster.settings.cache_dir or default_cache_dir()
        paths = sorted({r.path for split in corpus.splits.values() for r in split.recordings})
        own = cluster.share_of(paths)
        with ThreadPoolExecutor(4) as pool:
            converted = pool.map(lambda path: cached_audio(path, rate, cache), own)
            audio = cluster.in_order(list(cluster.progress(converted, "converting audio", total=len(own))))
        return cls(corpus, dict(zip(paths, audio, strict=True)), cluster, stored, rate, embeddings)

    def without_copies(self) -> "LoadedCorpus":
        """Copies of held-out clips would inflate the scores."""
        copies = self.corpus.copies({path: audio.digest for path, audio in self.audio.items()})
        for note in describe_copies(copies):
            log.warning("%s", note)
        return replace(self, corpus=self.corpus.without(copies))

    def clips(self, grid: FrameGrid, splits: Sequence[str] = TRAINING_SPLITS) -> Clips:
        return Clips(self.corpus, self.audio, grid, self.stored, splits, self.embedded.get(tuple(splits)))

    def present(self, splits: Iterable[str]) -> list[str]:
        return [name for name in splits if name in self.corpus.splits]

    def audio_fingerprint(self, splits: Iterable[str]) -> str:
        recordings = {name: self.corpus.splits[name].recordings for name in self.present(splits)}
        digests = {name: [self.audio[r.path].digest for r in found] for name, found in recordings.items()}
        return fingerprint(digests, self.stored and [self.stored.stamp(name) for name in recordings])

    def labelled_fingerprint(self, splits: Sequence[str]) -> str:
        labels = [
            (split.listed, split.missing, split.durations, [(r.id, r.events, r.tags) for r in split.recordings])
            for split in map(self.corpus.splits.__getitem__, self.present(splits))
        ]
        return fingerprint(self.audio_fingerprint(splits), self.corpus.classes, labels)

    def batches(self, clips: Dataset[Batch], positions: Sequence[int], label: str) -> Iterator[Batch]:
        """This process's share of those clips, in order and on its device."""
        own, size = self.cluster.share_of(positions), self.cluster.inference_batch
        groups = [own[start : start + size] for start in range(0, len(own), size)]
        for batch in self.cluster.progress(loader(clips, groups, self.cluster.workers, self.cluster.device), label):
            yield batch.to(self.cluster.device)

    def store(
        self, clips: Dataset[Batch], positions: range, folder: Path, field: str, compute: Callable[[Batch], Tensor]
    ) -> None:
        """Write what `compute` gives for each of those clips, for `WithStored` to read."""
        # A resumed stage skips this, so it must leave the random numbers as they were.
        with torch.no_grad(), torch.random.fork_rng([]), autocast(self.cluster.precision, self.cluster.device):
            batches = map(compute, self.batches(clips, positions, f"storing {field}"))
            write_shard(folder, field, self.cluster.rank, self.cluster.world, len(positions), batches)
        self.cluster.gather(None)

    @contextmanager
    def storing(
        self, clips: Dataset[Batch], count: int, folder: Path, field: str, compute: Callable[[Batch], Tensor]
    ) -> Iterator[Dataset[Batch]]:
        """The clips with one more field, which stays on disk until the block has succeeded."""
        complete = folder / f"{field}.complete"
        if not self.cluster.on_main(complete.exists):
            self.store(clips, range(count), folder, field, compute)
            self.cluster.on_main(complete.touch)
        yield WithStored(clips, folder, field)
        self.cluster.on_main(complete.unlink)
        (folder / f"{field}-{self.cluster.rank}.npy").unlink()

    def score(self, detector: Detector, split: str) -> dict[str, Scores]:
        """Raw scores for a whole split. The processes share the work, and each gets all of the result."""
        recordings = self.corpus.splits[split].recordings
        own = self.cluster.share_of(recordings)
        by_member = [self._suited_to(m.model.trunk.backbone)._score(m, own, split) for m in detector.members]
        scores = self.cluster.in_order([average(members) for members in zip(*by_member, strict=True)])
        return dict(sorted(zip((recording.id for recording in recordings), scores, strict=True)))

    def _suited_to(self, backbone: Backbone) -> "LoadedCorpus":
        """The members of an ensemble may differ in what they take."""
        if backbone.front_end.sample_rate == self.rate and backbone.reads_files == bool(self.stored):
            return self
        return self.convert(self.corpus, backbone, self.cluster, self.embeddings)

    def _score(self, scorer: Scorer, recordings: Sequence[Recording], split: str) -> list[Scores]:
        scorer.model.to(self.cluster.device)
        scorer.precision, scorer.batch_size = self.cluster.precision, self.cluster.inference_batch
        streams = (self.audio[r.path].blocks() for r in self.cluster.progress(recordings, f"scoring {split}"))
        embeddings = (self.stored.read(r.path) for r in recordings) if self.stored else None
        if (folder := self.embedded.get((split,))) and self._one_clip_each(split, scorer.grid):
            rows = self.cluster.share_of(range(len(self.corpus.splits[split].recordings)))
            embeddings = (read_rows(folder, "embeddings", [row])[0].numpy() for row in rows)
        return list(scorer.score_streams(streams, embeddings))

    def _one_clip_each(self, split: str, grid: FrameGrid) -> bool:
        """Longer recordings are scored in overlapping windows, which are not the clips that were embedded."""
        return all(self.audio[r.path].samples <= grid.samples for r in self.corpus.splits[split].recordings)
