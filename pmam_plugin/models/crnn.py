"""The DCASE 2024 baseline's CRNN on frozen frame embeddings, and its variants."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.config.model import CrnnSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.frames import FrameGrid
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.cnn import CNNS
from pmam_plugin.models.dropout import Dropout
from pmam_plugin.models.front_ends import BaselineMel, FrontEnd
from pmam_plugin.models.gru import BidirectionalGru
from pmam_plugin.models.network import Detection, Network, Output, Trunk
from pmam_plugin.models.pooling import resample_time, weighted_mean
from pmam_plugin.models.position_norm import PositionNorm

MEL_FRAMES_A_STEP = 4


def _fit_length(sequence: Tensor, length: int) -> Tensor:
    """Cut `[B,S,D]` short, or repeat its last step."""
    return torch.cat([sequence[:, :length], sequence[:, -1:].expand(-1, max(length - sequence.shape[1], 0), -1)], 1)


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
        self.spectrogram = BaselineMel(rate := backbone.front_end.sample_rate)
        self.samples, hop = round(clip_seconds * rate), MEL_FRAMES_A_STEP * self.spectrogram.hop
        self.grid = FrameGrid(rate, hop, -(-self.samples // hop))
        self.mel_frames = min(self.samples // self.spectrogram.hop + 1, MEL_FRAMES_A_STEP * self.grid.frames)
        self.steps = self.mel_frames // MEL_FRAMES_A_STEP

        width = backbone.width
        self.norm = PositionNorm(torch.Size([self.steps, width])) if settings.feature_norm == "position" else None
        self.cnn = settings.cnn and CNNS[settings.cnn.name](self.mel_frames, self.spectrogram.bands, settings.cnn)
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
        return self.spectrogram

    def mel(self, audio: Tensor) -> Tensor:
        if not self.cnn:  # nothing would read it, so one silent band stands in
            return audio.new_zeros(len(audio), self.grid.frames, 1)
        return _fit_length(self.spectrogram(audio[:, : self.samples]), MEL_FRAMES_A_STEP * self.grid.frames)

    @torch.no_grad()
    def embed(self, audio: Tensor) -> Tensor:
        return resample_time(self.backbone.embed(audio[:, : self.samples]).float(), self.steps)

    def align(self, embeddings: Tensor) -> Tensor:
        pooled = resample_time(embeddings, self.steps)
        return _fit_length(self.norm(pooled) if self.norm else pooled, self.grid.frames)

    def inputs(self, batch: Batch) -> tuple[Tensor, Batch]:
        return super().inputs(batch._replace(embeddings=self._embeddings_of(batch)))

    def fit_position_norm(self, batches: Iterable[Batch], add_up: Callable[[Tensor], Tensor]) -> None:
        assert self.norm
        self.norm.fit((resample_time(self._embeddings_of(batch), self.steps) for batch in batches), add_up)

    def hold_pretrained(self) -> None:
        self.backbone.requires_grad_(False).eval()

    def forward(self, mel: Tensor, embeddings: Tensor) -> Tensor:
        """`[B,T,2*recurrent_width]`"""
        frames = self.drop_stretch(embeddings[:, : self.steps])
        if self.cnn:
            decibels = mel[:, : self.mel_frames].clamp(-50, 80)
            lowest, highest = decibels.amin((1, 2), keepdim=True), decibels.amax((1, 2), keepdim=True)
            local = self.cnn((decibels - lowest) / (highest - lowest + 1e-8) * 2 - 1)
            frames = torch.cat([self.drop_stretch(resample_time(local, self.steps)), frames], 2)
        return _fit_length(self.dropout(self.recurrent(self.merge(self.dropout(frames)))), self.grid.frames)

    def _embeddings_of(self, batch: Batch) -> Tensor:
        return self.embed(batch.audio) if batch.embeddings is None else batch.embeddings


class Crnn(Network):
    trunk: CrnnTrunk

    def __init__(self, trunk: CrnnTrunk, classes: Sequence[str]) -> None:
        width = 2 * trunk.settings.recurrent_width
        super().__init__(trunk, classes, frames=width, attention=width)

    def forward(self, mel: Tensor, batch: Batch, *, as_teacher: bool = False) -> Output:
        features = self.trunk(mel, batch.embeddings)
        frames = self.classify("frames", features).sigmoid()
        return Output(frames, weighted_mean(frames, self._attention(features, batch.class_mask), batch.valid))

    def detect(self, audio: Tensor, valid: Tensor, embeddings: Tensor | None = None) -> Detection:
        aligned = self.trunk.align(self.trunk.embed(audio)) if embeddings is None else embeddings
        features = self.trunk(self.trunk.mel(audio), aligned)
        return Detection(self.classify("frames", features), self._attention(features))

    def _attention(self, features: Tensor, class_mask: Tensor | None = None) -> Tensor:
        """As in the baseline, the softmax runs over the classes. The repeated frame counts for nothing."""
        logits = self.classify("attention", features[:, : self.trunk.steps])
        if class_mask is not None:
            logits = logits.masked_fill(~class_mask[:, None], -1e30)
        return F.pad(logits.softmax(2).clamp_min(1e-7), (0, 0, 0, features.shape[1] - self.trunk.steps))
