"""One network with its decoding: windows of audio in, raw scores out."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.hardware import autocast, choose_precision, inference_batch
from pmam_plugin.models.network import Detection, Network
from pmam_plugin.models.pooling import weighted_mean
from pmam_plugin.prediction.windows import Engine, Window, WindowedRecording

NO_AUDIO = np.zeros(0, np.float32)


def decode(detection: Detection, valid: Tensor, settings: DecodeSettings) -> Tensor:
    """Scores `[B,T,C]` from a network's logits. `valid[B,T]` is false on padding."""
    frames = (detection.logits / settings.temperature).sigmoid()
    weights = frames if detection.attention is None else detection.attention
    clip = weighted_mean(frames, weights, valid)[:, None]
    combined = {
        "multiply": frames * clip,
        "minimum": frames.minimum(clip),
        "only": clip.expand_as(frames),
        "ignore": frames,
    }
    return combined[settings.clip_score] * (clip >= settings.clip_threshold)


@dataclass(frozen=True, eq=False)
class Scorer:
    """A network, and how to run it. It runs on the device that its weights are on.

    Args:
        model: the network.
        decode: how its logits become scores.
        precision: auto, fp32, bf16 or fp16.
        batch_size: windows at a time. None suits it to the device.
    """

    model: Network
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    precision: str = "auto"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        choose_precision(self.precision, self.device)  # an unknown one is refused now, and not blamed on a recording

    @property
    def grid(self) -> FrameGrid:
        """The sample rate and frames of one window."""
        return self.model.trunk.grid

    @property
    def device(self) -> torch.device:
        """Where the network is."""
        return next(self.model.parameters()).device

    @property
    def overlap(self) -> int:
        """The frames that neighbouring windows share."""
        return int(self.grid.frames * self.decode.overlap)

    def engine(self) -> Engine:
        """A new sliding-window engine around this network."""
        batch_size = self.batch_size or inference_batch(self.device)
        pad_last = self.model.trunk.pads_last_window
        return Engine(self.score_windows, self.grid, self.model.classes, self.overlap, batch_size, pad_last)

    def score_streams(
        self, recordings: Iterable[Iterable[np.ndarray]], embeddings: Iterator[np.ndarray] | None = None
    ) -> Iterator[Scores]:
        """Raw scores for each recording, in order. Their windows share batches.

        Args:
            recordings: each is chunks `[N]` of mono audio at the grid's sample rate.
            embeddings: each recording's stored embeddings `[S,D]`, for a network that reads them.
        """
        engine = self.engine()
        under_way: deque[WindowedRecording] = deque()
        for chunks in recordings:
            recording = engine.start(next(embeddings) if embeddings else None)
            for chunk in chunks:
                engine.feed(recording, chunk)
            if not recording.samples:
                raise InputError("The audio is empty.")
            engine.feed(recording, NO_AUDIO, last=True)
            under_way.append(recording)
            while under_way and under_way[0].finished:
                yield under_way.popleft().take()
        engine.flush()
        for recording in under_way:
            yield recording.take()

    @torch.no_grad()
    def score_windows(self, windows: Sequence[Window]) -> Iterator[np.ndarray]:
        """Scores `[frames,C]` for each window, without its padding. A GPU is not waited for until they are read."""
        grid, device = self.grid, self.device
        audio = torch.empty(len(windows), grid.samples, pin_memory=device.type == "cuda")
        for row, window in zip(audio.numpy(), windows, strict=True):
            row[: len(window.audio)] = window.audio
            row[len(window.audio) :] = 0
        lengths = [grid.frames_covering(len(window.audio)) for window in windows]
        valid = (torch.arange(grid.frames) < torch.tensor(lengths)[:, None]).to(device)
        stored = [self._aligned(window.embeddings, window.start) for window in windows if window.embeddings is not None]
        scores = self.score_clips(audio.to(device, non_blocking=True), valid, torch.cat(stored) if stored else None)
        return _without_padding(scores, lengths)

    @torch.no_grad()
    def score_clips(self, audio: Tensor, valid: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """Scores `[B,T,C]` for whole clips `audio[B,N]`. `valid[B,T]` is false on padding."""
        in_training = [module for module in self._modules if module.training]  # a phase may have frozen some parts
        for module in in_training:
            module.training = False
        with autocast(self.precision, audio.device):
            detection = self.model.detect(audio, valid, embeddings)
        for module in in_training:
            module.training = True
        return decode(detection, valid, self.decode)

    @cached_property
    def _modules(self) -> list[nn.Module]:
        """Walking the network anew would take a tenth of a live window's time."""
        return list(self.model.modules())

    def _aligned(self, embeddings: np.ndarray, start: int) -> Tensor:
        """A recording may be a little longer than its stored embeddings, whose last frame then stands in."""
        frames = (torch.arange(self.grid.frames) + start).clamp_max(self.grid.frames - 1)
        return self.model.trunk.align(torch.from_numpy(embeddings)[None].to(self.device))[:, frames]


def _without_padding(scores: Tensor, lengths: Sequence[int]) -> Iterator[np.ndarray]:
    for row, length in zip(scores.cpu().numpy(), lengths, strict=True):
        yield row[:length]
