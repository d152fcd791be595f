"""What every stage of a run is given."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pmam_plugin.audio.cache import CachedAudio, cached_audio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.audio.identity import default_cache_dir
from pmam_plugin.config import Config
from pmam_plugin.config.migration import fingerprinted
from pmam_plugin.corpus.corpus import Corpus, Recording, Split
from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.data.clip_arrays import ClipArrays
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.hdf5 import EmbeddingFiles
from pmam_plugin.data.subsample import with_short_held_out
from pmam_plugin.errors import InputError
from pmam_plugin.files import fingerprint
from pmam_plugin.models.network import Trunk
from pmam_plugin.pipeline.store.stage import RunFolder, Stage, Work
from pmam_plugin.training.cluster.processes import Cluster

MIXTURES = ("mixtures",)  # among the keys of `RunContext.embedded`
THREADS = 4


@dataclass(frozen=True)
class RunContext:
    """A run's settings and folder, and its corpus as one trunk takes it."""

    config: Config
    folder: RunFolder
    corpus: Corpus
    grid: FrameGrid
    audio: Mapping[Path, CachedAudio]
    embedding_files: EmbeddingFiles | None = None  # the baseline's, if the trunk reads them
    embedded: Mapping[tuple[str, ...], ClipArrays] = field(default_factory=dict)  # by splits, what this run embedded

    @classmethod
    def open(cls, config: Config, folder: RunFolder, corpus: Corpus, trunk: Trunk) -> "RunContext":
        """Convert the corpus's audio for that trunk."""
        files = _embedding_files(config, corpus, trunk)
        corpus = with_short_held_out(corpus)
        audio = convert_audio(corpus, trunk.grid.sample_rate, folder.cluster)
        return cls(config, folder, corpus, trunk.grid, audio, files)

    def suited_to(self, trunk: Trunk) -> "RunContext":
        """The same corpus for another trunk, as the members of an ensemble may differ in what they take."""
        if trunk.grid == self.grid and (trunk.embedding_source == "files") == bool(self.embedding_files):
            return self
        return self.open(self.config, self.folder, self.corpus, trunk)

    @property
    def cluster(self) -> Cluster:
        """The processes that share the run."""
        return self.folder.cluster

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as they go into fingerprints."""
        return fingerprinted(self.config)

    def stage(self, name: str, inputs: object, work: Work, revision: int = 0, earlier: object = None) -> Stage:
        """See `RunFolder.stage`."""
        return self.folder.stage(name, inputs, work, revision, earlier)

    def present(self, splits: Iterable[str]) -> list[str]:
        """Those of the splits that the corpus has."""
        return [name for name in splits if name in self.corpus.splits]

    def clips(self, splits: Sequence[str] = TRAINING_SPLITS) -> Clips:
        """The clips of those splits, with their embeddings if any are stored."""
        clips = Clips(
            self.corpus, self.audio, self.grid, splits, round_offsets_up=self.config.finetune.round_offsets_up
        )
        if self.embedding_files:
            return clips.with_arrays(embeddings=self.embedding_files.arrays_of(clip.recording for clip in clips.clips))
        if embeddings := self.embedded.get(tuple(splits)):
            return clips.with_arrays(embeddings=embeddings)
        return clips

    def whole_embeddings(self, split: str) -> ClipArrays | None:
        """The stored embeddings of a split, with a position for each recording."""
        recordings = self.corpus.splits[split].recordings
        if self.embedding_files:
            return self.embedding_files.arrays_of(recordings)
        if any(self.audio[recording.path].samples > self.grid.samples for recording in recordings):
            return None  # it is scored in overlapping windows, which are not the clips that were embedded
        return self.embedded.get((split,))

    def audio_fingerprint(self, splits: Iterable[str]) -> str:
        """Of what the model is given of those splits, whatever the files are called."""
        names = self.present(splits)
        digests = {name: [self.audio[r.path].digest for r in self.corpus.splits[name].recordings] for name in names}
        stamps = [self.embedding_files.stamp(name) for name in names] if self.embedding_files else None
        return fingerprint(digests, stamps)

    def labelled_fingerprint(self, splits: Sequence[str]) -> str:
        """Of the audio and the labels of those splits."""
        labels = [_labels_of_split(self.corpus.splits[name]) for name in self.present(splits)]
        return fingerprint(self.audio_fingerprint(splits), self.corpus.classes, labels)


def _labels_of_split(split: Split) -> list[object]:
    return [split.listed, split.missing, split.durations, list(map(_labels_of_recording, split.recordings))]


def _labels_of_recording(recording: Recording) -> list[object]:
    labels: list[object] = [recording.id, recording.events, recording.tags]
    return [*labels, *filter(None, (recording.unjudged, recording.judged_for))]


def _embedding_files(config: Config, corpus: Corpus, trunk: Trunk) -> EmbeddingFiles | None:
    if trunk.embedding_source != "files":
        return None
    folder = config.embeddings or corpus.embeddings
    if not folder:
        raise InputError(
            "This model reads stored embeddings. Name their folder with embeddings=FOLDER (`pmam embed` writes "
            "them), or train with a backbone: model.backbone.name=beats model.backbone.weights=FILE."
        )
    return EmbeddingFiles(folder, corpus, trunk.backbone.width)


def convert_audio(corpus: Corpus, sample_rate: int, cluster: Cluster) -> dict[Path, CachedAudio]:
    """Decode every file that is not in the cache yet, so that a bad one is found before training."""
    cache = cluster.settings.cache_dir or default_cache_dir()
    excerpts = {r.path: r.excerpts for split in corpus.splits.values() for r in split.recordings}
    paths = sorted(excerpts)
    own = cluster.share_of(paths)
    with ThreadPoolExecutor(THREADS) as pool:
        converted = pool.map(lambda path: cached_audio(path, sample_rate, cache, excerpts[path], corpus.channel), own)
        audio = list(cluster.progress(converted, "converting audio", total=len(own)))
    return dict(zip(paths, cluster.in_order(audio), strict=True))
