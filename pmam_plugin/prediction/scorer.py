"""One network with its decoding: windows of audio in, raw scores out."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.hardware import autocast, inference_batch
from pmam_plugin.models.network import Detection, Network
from pmam_plugin.models.pooling import weighted_mean
from pmam_plugin.prediction.windows import Stitcher, Window, Windower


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
    batch_size: int | None = None  # None suits it to the device

    @property
    def grid(self) -> FrameGrid:
        return self.model.trunk.grid

    @property
    def windows_at_a_time(self) -> int:
        return self.batch_size or inference_batch(next(self.model.parameters()).device)

    def score_streams(
        self, recordings: Iterable[Iterable[np.ndarray]], embeddings: Iterator[np.ndarray] | None = None
    ) -> Iterator[Scores]:
        """Raw scores for each recording, given as chunks of mono audio at the grid's rate. Windows share batches."""
        grid, size = self.grid, self.windows_at_a_time
        queue: list[tuple[_Job, Window]] = []
        read: deque[_Job] = deque()
        running: list[tuple[_Job, Window]] = []  # a GPU scores these while the next are read
        results: Iterator[np.ndarray] = iter(())

        def collect() -> None:
            for (job, window), scores in zip(running, results, strict=True):
                job.frames.append(job.stitcher.add(window.start, scores))
            running.clear()

        def work_off(leave: int) -> Iterator[Scores]:
            nonlocal results
            while len(queue) > leave:
                collect()
                running[:], queue[:] = queue[:size], queue[size:]
                results = self.score_windows([window for _, window in running])
            if not leave:
                collect()
            unfinished = next((job for job, _ in (*running, *queue)), None)
            while read and read[0] is not unfinished:
                job = read.popleft()
                values = np.concatenate([*job.frames, job.stitcher.finish()])
                yield Scores(grid.boundaries(job.windower.samples), values, self.model.classes)

        for chunks in recordings:
            current = _Job(
                Windower(grid, next(embeddings) if embeddings else None), Stitcher(grid, len(self.model.classes)), []
            )
            for chunk in chunks:
                queue += [(current, window) for window in current.windower.push(chunk)]
                yield from work_off(size - 1)
            if not current.windower.samples:
                raise InputError("The audio is empty.")
            queue += [(current, window) for window in current.windower.finish()]
            read.append(current)
        yield from work_off(0)

    @torch.no_grad()
    def score_windows(self, windows: list[Window]) -> Iterator[np.ndarray]:
        """Scores `[frames,C]` for each window, without its padding. A GPU is not waited for until they are read."""
        grid, device = self.grid, next(self.model.parameters()).device
        lengths = [grid.frames_covering(len(window.audio)) for window in windows]
        audio = torch.empty(len(windows), grid.samples, pin_memory=device.type == "cuda")
        for row, window in zip(audio.numpy(), windows, strict=True):
            row[: len(window.audio)], row[len(window.audio) :] = window.audio, 0
        valid = (torch.arange(grid.frames) < torch.tensor(lengths)[:, None]).to(device)
        stored = [self._aligned(w.embeddings, w.start, device) for w in windows if w.embeddings is not None]
        scores = self.score_clips(audio.to(device, non_blocking=True), valid, torch.cat(stored) if stored else None)

        def rows() -> Iterator[np.ndarray]:
            yield from (row[:length] for row, length in zip(scores.cpu().numpy(), lengths, strict=True))

        return rows()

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
