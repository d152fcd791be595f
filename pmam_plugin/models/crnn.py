"""The DCASE 2024 baseline's CRNN on frozen frame embeddings, and its variants."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import CrnnSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.kernels.dropout import Dropout
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.cnn import CNNS
from pmam_plugin.models.front_ends import BaselineMel, FrontEnd
from pmam_plugin.models.gru import BidirectionalGru
from pmam_plugin.models.network import Detection, Network, Output, Trunk, fit_length
from pmam_plugin.models.pooling import resample_time, weighted_mean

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
        super().__init__()
        backbone.check_clip_length(clip_seconds)
        self.settings, self.clip_seconds, self.embedder = settings, clip_seconds, backbone
        self.baseline_mel = BaselineMel(rate := backbone.front_end.sample_rate)
        self.samples, hop = round(clip_seconds * rate), MEL_FRAMES_A_STEP * self.baseline_mel.hop
        self.grid = FrameGrid(rate, hop, -(-self.samples // hop))
        self.mel_frames = min(self.samples // self.baseline_mel.hop + 1, MEL_FRAMES_A_STEP * self.grid.frames)
        self.take_embeddings(self.mel_frames // MEL_FRAMES_A_STEP)

        width = backbone.width
        self.cnn = settings.cnn and CNNS[settings.cnn.name](self.mel_frames, self.baseline_mel.bands, settings.cnn)
        self.merge = nn.Linear(self.cnn.width + width, self.cnn.width) if self.cnn else nn.Identity()
        self.recurrent = BidirectionalGru(
            self.cnn.width if self.cnn else width, settings.recurrent_width, settings.recurrent_layers
        )
        self.drop_stretch = DropStretch(self.grid.frames_in(settings.dropped_stretch))
        self.dropout = Dropout(settings.dropout)

    @property
    def backbone(self) -> Backbone:
        return self.embedder

    @property
    def front_end(self) -> FrontEnd:
        return self.baseline_mel

    def spectrogram(self, audio: Tensor) -> Tensor:
        return fit_length(self.front_end(audio[:, : self.samples]), MEL_FRAMES_A_STEP * self.grid.frames)

    def forward(self, mel: Tensor, embeddings: Tensor) -> Tensor:
        """`[B,T,2*recurrent_width]`"""
        frames = self.drop_stretch(embeddings[:, : self.steps])
        if self.cnn:
            decibels = mel[:, : self.mel_frames].clamp(-50, 80)
            lowest, highest = decibels.amin((1, 2), keepdim=True), decibels.amax((1, 2), keepdim=True)
            local = self.cnn((decibels - lowest) / (highest - lowest + 1e-8) * 2 - 1)
            frames = torch.cat([self.drop_stretch(resample_time(local, self.steps)), frames], 2)
        return fit_length(self.dropout(self.recurrent(self.merge(self.dropout(frames)))), self.grid.frames)


class Crnn(Network):
    trunk: CrnnTrunk

    def __init__(self, trunk: CrnnTrunk, classes: Sequence[str]) -> None:
        width = 2 * trunk.settings.recurrent_width
        super().__init__(trunk, classes, frames=width, attention=width)

    def forward(self, mel: Tensor, batch: Batch, *, as_teacher: bool = False) -> Output:
        features = self.trunk(mel, batch.embeddings)
        frames = self.classify("frames", features).sigmoid()
        return Output(frames, weighted_mean(frames, self._attention(features, batch.class_mask), batch.valid))

    def detect_in(self, mel: Tensor, valid: Tensor, embeddings: Tensor | None) -> Detection:
        features = self.trunk(mel, embeddings)
        return Detection(self.classify("frames", features), self._attention(features))

    def _attention(self, features: Tensor, class_mask: Tensor | None = None) -> Tensor:
        """As in the baseline, the softmax runs over the classes. The repeated frame counts for nothing."""
        logits = self.classify("attention", features[:, : self.trunk.steps])
        if class_mask is not None:
            logits = logits.masked_fill(~class_mask[:, None], -1e30)
        return F.pad(logits.softmax(2).clamp_min(1e-7), (0, 0, 0, features.shape[1] - self.trunk.steps))
