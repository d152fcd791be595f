"""What a trunk and a detector make of each stretch."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from pmam_plugin.audio.decoding import Converter, audio_header, read_stretch
from pmam_plugin.audio.frames import window_starts
from pmam_plugin.corpus.events import Event, TimedLabels
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import MODEL, TRUNK
from pmam_plugin.hardware import autocast, choose_device, inference_batch
from pmam_plugin.labelling.stretches import Passage
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.prediction import Detector

log = logging.getLogger(__name__)

MOMENTS = 16  # that describe a stretch


class Heard(NamedTuple):
    """One stretch of a recording. Times are the recording's own."""

    path: Path
    onset: float
    offset: float
    moments: Tensor  # [MOMENTS,D]: the backbone's frames, averaged over equal parts of the stretch
    peaks: np.ndarray  # [C]: each class's highest post-processed score; empty without a detector
    events: list[Event]

    @property
    def seconds(self) -> float:
        """Its length."""
        return self.offset - self.onset


@dataclass(frozen=True)
class Listener:
    """A trunk, the detector that it belongs to if there is one, and the channel that they hear."""

    trunk: Trunk
    detector: Detector | None = None
    channel: int | None = None

    @classmethod
    def load(cls, run: Path, device: str | None = None, channel: int | None = None) -> "Listener":
        """From a run's detector or, if it had no labels, its pretrained trunk. A model's folder will do too."""
        if (run / TRUNK).is_dir() and not (run / MODEL).is_dir():
            trunk = load_trunk(run / TRUNK)
            if trunk.embedding_source == "files":
                raise InputError(f"{run}: this model reads stored embeddings, so it cannot hear other audio.")
            return cls(trunk.to(choose_device(device)).eval(), None, channel)
        detector = Detector.load(run, device)
        detector.require_backbones()
        return cls(detector.members[0].model.trunk, detector, channel)

    @property
    def classes(self) -> tuple[str, ...]:
        """The detector's, if there is one."""
        return self.detector.classes if self.detector else ()

    def hear(self, passages: Sequence[Passage], label: str) -> list[Heard]:
        """Every stretch of those passages. One that cannot be decoded is passed over, with a warning."""
        heard: list[Heard] = []
        for passage in tqdm(passages, label, leave=False):
            try:
                heard += list(self._hear(passage))
            except InputError as error:
                log.warning("%s Its stretches from %.0f s are passed over.", error, passage.edges[0])
        return heard

    def _hear(self, passage: Passage) -> Iterator[Heard]:
        grid = self.trunk.grid
        start = passage.edges[0]
        sample_rate = audio_header(passage.path).sample_rate
        samples = read_stretch(passage.path, start, passage.edges[-1], self.channel)
        frames = self._frames(Converter(sample_rate, grid.sample_rate, passage.path)(samples, last=True))
        scores = self.detector.postprocess(self.detector.scores(samples, sample_rate)) if self.detector else None
        for onset, offset in passage.stretches:
            first, stop = grid.span(onset - start, offset - start)
            own = frames[min(first, len(frames) - 1) : stop]
            moments = F.adaptive_avg_pool1d(own.T, MOMENTS).T.half()
            peaks, events = self._detected(scores, onset - start, offset - start)
            yield Heard(passage.path, onset, offset, moments, peaks, TimedLabels(events).shifted(start).events)

    @torch.no_grad()
    def _frames(self, audio: np.ndarray) -> Tensor:
        """`[frames,D]` on the CPU, from windows that overlap only at the end."""
        trunk, grid = self.trunk, self.trunk.grid
        device = next(trunk.parameters()).device
        length = max(grid.frames_covering(len(audio)), 1)
        starts = window_starts(length, grid.frames, grid.frames)
        windows = np.stack([grid.pad(audio[start * grid.hop :][: grid.samples])[0] for start in starts])
        with autocast("auto", device):
            batches = torch.from_numpy(windows).split(inference_batch(device))
            *whole, last = torch.cat([trunk.align(trunk.embed(batch.to(device))) for batch in batches]).cpu()
        frames = torch.cat([*whole, last[len(whole) * grid.frames - starts[-1] :]])[:length]
        return F.layer_norm(frames, frames.shape[1:])

    def _detected(self, scores: Scores | None, onset: float, offset: float) -> tuple[np.ndarray, list[Event]]:
        if scores is None or self.detector is None:
            return np.zeros(0), []
        inside = scores.between(onset, offset)
        events = inside.events(self.detector.chosen().thresholds)
        return inside.values.max(0, initial=0), [event._replace(confidence=inside.peak(event)) for event in events]
