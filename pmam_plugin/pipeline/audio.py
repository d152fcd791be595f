"""A corpus with its audio converted, and what stages need from it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch.utils.data import DataLoader

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.cache import CachedAudio, cached_audio, default_cache_dir
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.corpus import Corpus
from pmam_plugin.data.embeddings import StoredEmbeddings
from pmam_plugin.data.sources import TRAINING_SPLITS
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import fingerprint
from pmam_plugin.inference import Detector
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.training.cluster import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedCorpus:
    corpus: Corpus
    audio: dict[Path, CachedAudio]
    cluster: Cluster
    stored: StoredEmbeddings | None

    @classmethod
    def convert(cls, corpus: Corpus, backbone: Backbone, cluster: Cluster, embeddings: Path | None) -> "LoadedCorpus":
        """Decodes every file that is not in the cache yet, so that a bad one is found before training."""
        if backbone.reads_files and not embeddings:
            raise InputError("This model reads stored embeddings. Name their folder with embeddings=FOLDER.")
        stored = StoredEmbeddings(embeddings, corpus, backbone.width) if embeddings and backbone.reads_files else None
        rate = backbone.front_end.sample_rate
        cache = cluster.settings.cache_dir or default_cache_dir()
        paths = cluster.share_of(sorted({r.path for split in corpus.splits.values() for r in split.recordings}))
        with ThreadPoolExecutor(4) as pool:
            converted = pool.map(lambda path: cached_audio(path, rate, cache), paths)
            own = dict(zip(paths, cluster.progress(converted, "converting audio", total=len(paths)), strict=True))
        loaded = cls(
            corpus, {path: audio for part in cluster.gather(own) for path, audio in part.items()}, cluster, stored
        )
        loaded._warn_of_copies()
        return loaded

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

    def batches(self, clips: Clips, positions: Sequence[int], label: str) -> Iterator[Batch]:
        """This process's share of those clips, in order and on its device."""
        own, size = self.cluster.share_of(positions), self.cluster.settings.inference_batch
        groups = [own[start : start + size] for start in range(0, len(own), size)]
        loader = DataLoader(clips, batch_size=None, sampler=groups, num_workers=self.cluster.workers)
        for batch in self.cluster.progress(loader, label):
            yield batch.to(self.cluster.device)

    def score(self, detector: Detector, split: str) -> dict[str, Scores]:
        """Raw scores for a whole split. The processes share the work, and each gets all of the result."""
        detector.model.to(self.cluster.device)
        detector.precision, detector.batch_size = self.cluster.precision, self.cluster.settings.inference_batch
        recordings = self.cluster.share_of(self.corpus.splits[split].recordings)
        streams = (self.audio[r.path].blocks() for r in self.cluster.progress(recordings, f"scoring {split}"))
        embeddings = map(self.stored.read, (r.path for r in recordings)) if self.stored else None
        own = dict(zip((r.id for r in recordings), detector.score_streams(streams, embeddings), strict=True))
        return dict(sorted(pair for part in self.cluster.gather(own) for pair in part.items()))

    def _warn_of_copies(self) -> None:
        splits = self.corpus.splits
        trained_on = {
            self.audio[r.path].digest for name in self.present(TRAINING_SPLITS) for r in splits[name].recordings
        }
        for name in splits.keys() - set(TRAINING_SPLITS):
            if copies := [r.path.name for r in splits[name].recordings if self.audio[r.path].digest in trained_on]:
                log.warning(
                    "%s: %d clips have the same sound as a training clip: %s.", name, len(copies), some_of(copies)
                )
