"""One network with its decoding: windows of audio in, raw scores out."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.config.settings import DecodeSettings
from pmam_plugin.data.frames import FrameGrid
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.hardware import autocast
from pmam_plugin.inference.windows import Stitcher, Window, Windower
from pmam_plugin.models.network import Detection, Network
from pmam_plugin.models.pooling import weighted_mean


def decode(detection: Detection, valid: Tensor, settings: DecodeSettings) -> Tensor:
    frames = (detection.logits / settings.temperature).sigmoid()
    clip = weighted_mean(frames, frames if detection.attention is None else detection.attention, valid)[:, None]
    combined = {
        "multiply": frames * clip,
        "minimum": frames.minimum(clip),
        "only": clip.expand_as(frames),
        "ignore": frames,
    }
    return combined[settings.clip_score] * (clip >= settings.clip_threshold)


class _Job(NamedTuple):
    """A recording on its way through the model."""

    windower: Windower
    stitcher: Stitcher
    frames: list[np.ndarray]


@dataclass(eq=False)
class Scorer:
    model: Network
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    precision: str = "auto"
    batch_size: int = 8

    @property
    def grid(self) -> FrameGrid:
        return self.model.trunk.grid

    def score_streams(
        self, recordings: Iterable[Iterable[np.ndarray]], embeddings: Iterator[np.ndarray] | None = None
    ) -> Iterator[Scores]:
        """Raw scores for each recording, given as chunks of mono audio at the grid's rate. Windows share batches."""
        grid = self.grid
        queue: list[tuple[_Job, Window]] = []
        read: deque[_Job] = deque()

        def work_off(leave: int) -> Iterator[Scores]:
            while len(queue) > leave:
                batch, queue[:] = queue[: self.batch_size], queue[self.batch_size :]
                for (job, window), scores in zip(batch, self.score_windows([w for _, w in batch]), strict=True):
                    job.frames.append(job.stitcher.add(window.start, scores))
            while read and not (queue and queue[0][0] is read[0]):
                job = read.popleft()
                values = np.concatenate([*job.frames, job.stitcher.finish()])
                yield Scores(grid.boundaries(job.windower.samples), values, self.model.classes)

        for chunks in recordings:
            current = _Job(
                Windower(grid, next(embeddings) if embeddings else None), Stitcher(grid, len(self.model.classes)), []
            )
            for chunk in chunks:
                queue += [(current, window) for window in current.windower.push(chunk)]
                yield from work_off(self.batch_size - 1)
            if not current.windower.samples:
                raise InputError("The audio is empty.")
            queue += [(current, window) for window in current.windower.finish()]
            read.append(current)
        yield from work_off(0)

    @torch.no_grad()
    def score_windows(self, windows: list[Window]) -> list[np.ndarray]:
        """Scores `[frames,C]` for each window, without its padding."""
        device = next(self.model.parameters()).device
        padded = zip(*(self.grid.pad(window.audio) for window in windows), strict=True)
        audio, valid = (torch.from_numpy(np.stack(rows)).to(device) for rows in padded)
        stored = [self._aligned(w.embeddings, w.start, device) for w in windows if w.embeddings is not None]
        scores = self.score_clips(audio, valid, torch.cat(stored) if stored else None)
        return [row[:length] for row, length in zip(scores.cpu().numpy(), valid.sum(1).tolist(), strict=True)]

    @torch.no_grad()
    def score_clips(self, audio: Tensor, valid: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """`audio[B,N]` to scores `[B,T,C]`."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with autocast(self.precision, audio.device):
            detection = self.model.detect(audio, valid, embeddings)
        for module, mode in modes.items():  # a phase may have frozen only some parts
            module.training = mode
        return decode(detection, valid, self.decode)

    def _aligned(self, embeddings: np.ndarray, start: int, device: torch.device) -> Tensor:
        """A recording may be a little longer than its stored embeddings, whose last frame then stands in."""
        frames = (torch.arange(self.grid.frames) + start).clamp_max(self.grid.frames - 1)
        return self.model.trunk.align(torch.from_numpy(embeddings)[None].to(device))[:, frames]
