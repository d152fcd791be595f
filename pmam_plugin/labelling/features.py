"""The embeddings and scores of segments, and the prototypes that they hold."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pmam_plugin.audio.decoding import Converter, audio_header, read_stretch
from pmam_plugin.audio.frames import window_starts
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import MODEL, TRUNK
from pmam_plugin.hardware import autocast, choose_device, inference_batch
from pmam_plugin.labelling.examples import Example
from pmam_plugin.labelling.existing_labels import ExistingLabels
from pmam_plugin.labelling.segments import Excerpt
from pmam_plugin.labelling.strategies import Pool
from pmam_plugin.labels.events import Event, Stretch, TimedLabels
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.prediction import Detector
from pmam_plugin.prototypes.clustering import KMeans
from pmam_plugin.terminal import progress

log = logging.getLogger(__name__)

EMBEDDINGS = 16  # that describe a segment
NEIGHBOURHOOD = 20  # segments
PROTOTYPES, ITERATIONS = 64, 8
SAMPLED_EMBEDDINGS, OUTLIERS = 20_000, 2000
SEGMENTS_AT_A_TIME = 1024


class SegmentFeatures(NamedTuple):
    """One segment of a recording. Times are the recording's own."""

    path: Path
    onset: float
    offset: float
    embeddings: Tensor  # [EMBEDDINGS,D]: the backbone's frames, averaged over equal parts of the segment
    peaks: np.ndarray  # [C]: each class's highest post-processed score; empty without a detector
    events: list[Event]
    likeness: np.ndarray  # [E]: to each example sound, from -1 to 1; empty without any

    @property
    def seconds(self) -> float:
        """Its length."""
        return self.offset - self.onset


@dataclass(frozen=True)
class FeatureExtractor:
    """A trunk, the detector that it belongs to if there is one, and the channel that they take."""

    trunk: Trunk
    detector: Detector | None = None
    channel: int | None = None
    sought: Sequence[Tensor] = ()  # for each of `trunks`, the example sounds' embeddings [E,D]

    @classmethod
    def load(cls, run: Path, device: str | None = None, channel: int | None = None) -> "FeatureExtractor":
        """From a run's detector or, if it had no labels, its pretrained trunk. A model's folder will do too."""
        if (run / TRUNK).is_dir() and not (run / MODEL).is_dir():
            trunk = load_trunk(run / TRUNK)
            if trunk.embedding_source == "files":
                raise InputError(f"{run}: this model reads stored embeddings, so it cannot take other audio.")
            return cls(trunk.to(choose_device(device)).eval(), None, channel)
        detector = Detector.load(run, device)
        detector.require_backbones()
        return cls(detector.members[0].model.trunk, detector, channel)

    @property
    def classes(self) -> tuple[str, ...]:
        """The detector's, if there is one."""
        return self.detector.classes if self.detector else ()

    @property
    def trunks(self) -> list[Trunk]:
        """That of each of the detector's networks, or the only one."""
        return [member.model.trunk for member in self.detector.members] if self.detector else [self.trunk]

    def seeking(self, examples: Sequence[Example]) -> "FeatureExtractor":
        """One that also gives each segment's likeness to those sounds."""
        sought = [torch.stack([_example_embedding(trunk, one) for one in examples]) for trunk in self.trunks]
        return replace(self, sought=sought)

    def extract(self, excerpts: Sequence[Excerpt], label: str) -> list[SegmentFeatures]:
        """Every segment of those excerpts. One that cannot be decoded is passed over, with a warning."""
        segments: list[SegmentFeatures] = []
        for excerpt in progress(excerpts, label):
            try:
                segments += list(self._features(excerpt))
            except InputError as error:
                log.warning("%s Its segments from %.0f s are passed over.", error, excerpt.edges[0])
        return segments

    def _features(self, excerpt: Excerpt) -> Iterator[SegmentFeatures]:
        path, start = excerpt.path, excerpt.edges[0]
        sample_rate = audio_header(path).sample_rate
        samples = read_stretch(path, start, excerpt.edges[-1], self.channel)
        spans = [(onset - start, offset - start) for onset, offset in excerpt.segments]
        trunks = self.trunks if self.sought else [self.trunk]
        by_trunk = [_embeddings(trunk, samples, sample_rate, spans) for trunk in trunks]
        likeness = _likeness(by_trunk, self.sought) if self.sought else np.zeros((len(spans), 0))
        scores = self.detector.postprocess(self.detector.scores(samples, sample_rate)) if self.detector else None
        for number, (onset, offset) in enumerate(excerpt.segments):
            peaks, events = self._detected(scores, *spans[number])
            events = TimedLabels(events).shifted(start).events
            yield SegmentFeatures(path, onset, offset, by_trunk[0][number].half(), peaks, events, likeness[number])

    def _detected(self, scores: Scores | None, onset: float, offset: float) -> tuple[np.ndarray, list[Event]]:
        if scores is None or self.detector is None:
            return np.zeros(0), []
        inside = scores.between(onset, offset)
        events = inside.events(self.detector.chosen().thresholds)
        return inside.values.max(0, initial=0), [event._replace(confidence=inside.peak(event)) for event in events]


def _embeddings(trunk: Trunk, samples: np.ndarray, sample_rate: int, spans: Sequence[Stretch]) -> Tensor:
    """`[spans,EMBEDDINGS,D]`: the frames of each span, averaged over equal parts of it."""
    frames = _frames(trunk, Converter(sample_rate, trunk.grid.sample_rate)(samples, last=True))
    bounds = [trunk.grid.span(*span) for span in spans]
    inside = [frames[min(first, len(frames) - 1) : stop] for first, stop in bounds]
    return torch.stack([F.adaptive_avg_pool1d(some.T, EMBEDDINGS).T for some in inside])


@torch.no_grad()
def _frames(trunk: Trunk, audio: np.ndarray) -> Tensor:
    """`[frames,D]` on the CPU, from windows that overlap only at the end."""
    grid = trunk.grid
    device = next(trunk.parameters()).device
    length = max(grid.frames_covering(len(audio)), 1)
    starts = window_starts(length, grid.frames, grid.frames)
    windows = np.stack([grid.pad(audio[start * grid.hop :][: grid.samples])[0] for start in starts])
    with autocast("auto", device):
        batches = torch.from_numpy(windows).split(inference_batch(device))
        *whole, last = torch.cat([trunk.align(trunk.embed(batch.to(device))) for batch in batches]).cpu()
    frames = torch.cat([*whole, last[len(whole) * grid.frames - starts[-1] :]])[:length]
    return F.layer_norm(frames, frames.shape[1:])


def _example_embedding(trunk: Trunk, example: Example) -> Tensor:
    audio, span = example.in_noise(trunk.clip_seconds)
    return _embeddings(trunk, audio, example.sample_rate, [span]).mean((0, 1))


def _likeness(by_trunk: Sequence[Tensor], sought: Sequence[Tensor]) -> np.ndarray:
    """`[N,E]`: each example's highest cosine with one of a segment's embeddings, as the mean over the trunks."""
    cosines = [
        F.normalize(embeddings.float(), dim=2) @ F.normalize(examples.float(), dim=1).T
        for embeddings, examples in zip(by_trunk, sought, strict=True)
    ]
    return torch.stack(cosines).amax(2).mean(0).numpy()


def pool_of(
    candidates: Sequence[SegmentFeatures],
    examples: Sequence[SegmentFeatures],
    existing: ExistingLabels,
    classes: Sequence[str],
    seed: int,
) -> Pool:
    """The candidates and then the labelled examples, described by prototypes that are fitted to them all."""
    segments = [*candidates, *examples]
    present = np.zeros((len(segments), len(classes)), bool)
    for number, one in enumerate(examples, len(candidates)):
        events = existing.training[one.path].events
        present[number] = np.isin(classes, [e.label for e in events if e.onset < one.offset and e.offset > one.onset])
    span = NEIGHBOURHOOD * max(one.seconds for one in segments)
    resolved = {path: str(path.resolve()) for path in {one.path for one in segments}}
    places = [f"{one.onset // span} {resolved[one.path]}" for one in segments]
    return Pool(
        seconds=np.array([one.seconds for one in segments]),
        neighbourhoods=np.unique(places, return_inverse=True)[1],
        amounts=_amounts(torch.stack([one.embeddings for one in segments]), seed),
        peaks=np.stack([one.peaks for one in segments]),
        labelled=np.arange(len(segments)) >= len(candidates),
        present=present,
        likeness=np.stack([one.likeness for one in segments]),
    )


def _amounts(embeddings: Tensor, seed: int) -> np.ndarray:
    """`[N,EMBEDDINGS,D]` to `[N,K]`. The run's own prototypes would know nothing of sounds that are new here."""
    rows = embeddings.flatten(0, 1)
    groups = embeddings.split(SEGMENTS_AT_A_TIME)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        sample = rows[torch.randperm(len(rows))[:SAMPLED_EMBEDDINGS]].float()
        prototypes = KMeans(min(PROTOTYPES, len(sample)), sample.shape[1], ITERATIONS)
        prototypes.fit(sample)
        if len(sample) < len(rows):  # a rare sound that is not in the sample fits no prototype
            misfits = torch.cat([torch.cdist(some.flatten(0, 1).float(), prototypes.means).amin(1) for some in groups])
            prototypes.fit(torch.cat([rows[misfits.topk(OUTLIERS).indices].float(), sample]))
    return torch.cat([prototypes.posterior(some.float()).sum(1) for some in groups]).numpy()
