"""The DCASE 2024 baseline's CRNN on frozen frame embeddings, and its variants."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import CrnnSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.dropout import Dropout
from pmam_plugin.kernels.recurrence import run_gru
from pmam_plugin.kernels.switch import is_on
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.cnn import CNNS
from pmam_plugin.models.front_ends import BaselineMel, FrontEnd
from pmam_plugin.models.network import Detection, Network, Output, Trunk
from pmam_plugin.models.pooling import fit_length, resample_time, weighted_mean

MEL_FRAMES_A_STEP = 4


class DropStretch(nn.Dropout):
    """Zeroes one stretch of each clip in `[B,T,D]`, shorter than `longest` frames and than 30 % of the clip."""

    def __init__(self, longest: int) -> None:
        super().__init__()
        self.longest = longest

    def forward(self, frames: Tensor) -> Tensor:
        if not self.training:
            return frames
        clips, length, _ = frames.shape
        size, place = torch.rand(2, clips, 1, device=frames.device)
        size = size * min(self.longest, int(0.3 * length))
        offsets = torch.arange(length, device=frames.device) - (place * (length - size)).long()
        return frames * ((offsets < 0) | (offsets >= size.long()))[..., None]


class CrnnTrunk(Trunk):
    """The baseline's 156 steps of 64 ms fall short of a 10 s clip, so on our grid the last one is repeated."""

    settings: CrnnSettings

    def __init__(self, settings: CrnnSettings, clip_seconds: float, backbone: Backbone) -> None:
        backbone.check_clip_length(clip_seconds)
        mel = BaselineMel(backbone.front_end.sample_rate)
        samples = round(clip_seconds * mel.sample_rate)
        hop = MEL_FRAMES_A_STEP * mel.hop
        grid = FrameGrid(mel.sample_rate, hop, math.ceil(samples / hop))
        mel_frames = min(samples // mel.hop + 1, MEL_FRAMES_A_STEP * grid.frames)
        super().__init__(settings, clip_seconds, backbone, grid, embedding_steps=mel_frames // MEL_FRAMES_A_STEP)
        self.embedder = backbone
        self.baseline_mel = mel
        self.samples = samples
        self.mel_frames = mel_frames

        width = backbone.width
        self.cnn = settings.cnn and CNNS[settings.cnn.name](self.mel_frames, self.baseline_mel.bands, settings.cnn)
        self.merge = nn.Linear(self.cnn.width + width, self.cnn.width) if self.cnn else nn.Identity()
        self.recurrent = BidirectionalGru(
            self.cnn.width if self.cnn else width, settings.recurrent_width, settings.recurrent_layers
        )
        self.drop_stretch = DropStretch(self.grid.frames_in(settings.dropped_stretch))
        self.dropout = Dropout(settings.dropout)

    @property
    def front_end(self) -> FrontEnd:
        return self.baseline_mel

    def mel(self, audio: Tensor, *, random_edges: bool = False) -> Tensor:
        mel = super().mel(audio[:, : self.samples], random_edges=random_edges)
        return fit_length(mel, MEL_FRAMES_A_STEP * self.grid.frames)

    def forward(self, mel: Tensor | None, embeddings: Tensor) -> Tensor:
        """`mel[B,M,128]`, which only a CNN needs, and `embeddings[B,T,D]` to `[B,T,2*recurrent_width]`."""
        frames = self.drop_stretch(embeddings[:, : self.embedding_steps])
        if self.cnn:
            assert mel is not None
            local = resample_time(self.cnn(self.baseline_mel.scaled(mel[:, : self.mel_frames])), self.embedding_steps)
            frames = torch.cat([self.drop_stretch(local), frames], 2)
        return fit_length(self.dropout(self.recurrent(self.merge(self.dropout(frames)))), self.grid.frames)


class Crnn(Network):
    """A classifier of the frames, and the attention that pools them into clip scores."""

    trunk: CrnnTrunk

    def __init__(self, trunk: CrnnTrunk, classes: Sequence[str]) -> None:
        width = 2 * trunk.settings.recurrent_width
        super().__init__(trunk, classes, frames=width, attention=width)

    def forward(self, batch: Batch, *, as_teacher: bool = False) -> Output:
        features = self.trunk(batch.mel, batch.embeddings)
        frames = self.classify("frames", features).sigmoid()
        return Output(frames, weighted_mean(frames, self._attention(features, batch.class_mask), batch.valid))

    def _detect(self, mel: Tensor | None, valid: Tensor, embeddings: Tensor | None) -> Detection:
        features = self.trunk(mel, embeddings)
        return Detection(self.classify("frames", features), self._attention(features))

    def _attention(self, features: Tensor, class_mask: Tensor | None = None) -> Tensor:
        """As in the baseline, the softmax runs over the classes. The repeated frame counts for nothing."""
        logits = self.classify("attention", features[:, : self.trunk.embedding_steps])
        if class_mask is not None:
            logits = logits.masked_fill(~class_mask[:, None], -1e30)
        return F.pad(logits.softmax(2).clamp_min(1e-7), (0, 0, 0, features.shape[1] - self.trunk.embedding_steps))


class BidirectionalGru(nn.Module):
    """`[B,T,D]` to `[B,T,2*width]`. The recurrence is in fp32, as rounding would add up."""

    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.rnn = nn.GRU(inputs, width, layers, batch_first=True, bidirectional=True)

    def forward(self, frames: Tensor) -> Tensor:
        if is_on("gru") and frames.is_cpu:
            return run_gru(self.rnn, frames)
        with full_precision(frames):
            return self.rnn(frames.float())[0]
