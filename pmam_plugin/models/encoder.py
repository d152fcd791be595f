"""PMAM's encoder: a backbone and a CNN, merged on one frame grid."""

import torch
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid, window_starts
from pmam_plugin.config.model import PmamSettings
from pmam_plugin.errors import InputError
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.dropout import Dropout
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.cnn import CNNS
from pmam_plugin.models.pooling import AttentionPooling, resample_time
from pmam_plugin.models.position_norm import PositionNorm


class Encoder(nn.Module):
    """`mel[B,M,bands]` to latent frames `[B,T,width]`."""

    def __init__(self, backbone: Backbone, settings: PmamSettings, clip_seconds: float) -> None:
        super().__init__()
        self.embeds = settings.embed_once or backbone.reads_files  # then `features` are always given
        if self.embeds and settings.local_windows:
            raise InputError("Local windows need the backbone itself, not embeddings. Set model.local_windows=null.")
        backbone.check_clip_length(clip_seconds)
        self.backbone = backbone
        self.grid = _frame_grid(backbone, settings.frame_length, clip_seconds)
        self.windows = settings.local_windows
        by_position = settings.feature_norm == "position" and not self.embeds
        self.norm = PositionNorm(self._shape()) if by_position else nn.LayerNorm(backbone.width)
        self.frequency_pooling = (
            AttentionPooling(backbone.width, settings.pooling_heads)
            if backbone.frequency_patches > 1 and not self.embeds
            else nn.Identity()
        )
        self.dropout = Dropout(settings.feature_dropout)
        self.backbone_projection = nn.Linear(backbone.width, settings.width)
        mel_shape = self.grid.samples // backbone.front_end.hop, backbone.front_end.bands
        self.cnn = CNNS[settings.cnn.name](*mel_shape, settings.cnn) if settings.cnn else None
        if self.cnn is not None:
            self.cnn_projection = nn.Linear(self.cnn.width, settings.width)
            self.cnn_weight = nn.Parameter(torch.tensor(0.5))

    def forward(self, mel: Tensor, features: Tensor | None = None, window_step: float | None = None) -> Tensor:
        """`features` is the backbone's output, if the caller has it. `window_step` turns local windows on."""
        frames = self._project(self.backbone(mel) if features is None else features, self.grid.frames)
        if self.windows and window_step:
            frames = (frames + self._local_average(mel, self.windows.length, window_step)) / 2
        if self.cnn is not None:
            frames = frames + self.cnn_weight * resample_time(self.cnn_projection(self.cnn(mel)), self.grid.frames)
        return frames

    def backbone_frames(self, mel: Tensor, features: Tensor | None = None) -> Tensor:
        """The backbone's features alone, averaged over frequency: what the first prototypes are fitted to."""
        features = self.norm(self.backbone(mel) if features is None else features)
        return resample_time(features.mean(2) if features.ndim == 4 else features, self.grid.frames)

    @compilable
    def _project(self, features: Tensor, length: int) -> Tensor:
        # Both steps are linear, so projecting before the upsampling is the same and cheaper.
        pooled = self.frequency_pooling(self.norm(features))
        return resample_time(self.backbone_projection(self.dropout(pooled)), length)

    def _local_average(self, mel: Tensor, window: float, step: float) -> Tensor:
        total, stride = self.grid.frames, mel.shape[1] // self.grid.frames
        length = min(self.grid.frames_in(window), total)
        sums = mel.new_zeros(len(mel), total, self.backbone_projection.out_features)
        counts = mel.new_zeros(total, 1)
        for start in window_starts(total, length, max(self.grid.frames_in(step), 1)):
            features = self.backbone(mel[:, start * stride : (start + length) * stride])
            sums[:, start : start + length] += self._project(features, length)
            counts[start : start + length] += 1
        return sums / counts

    @torch.no_grad()
    def _shape(self) -> torch.Size:
        return self.backbone(self.backbone.front_end(torch.zeros(1, self.grid.samples))).shape[1:]


def _frame_grid(backbone: Backbone, frame_length: float, clip_seconds: float) -> FrameGrid:
    rate, mel_hop = backbone.front_end.sample_rate, backbone.front_end.hop
    hop = round(frame_length * rate)
    if hop < mel_hop or hop % mel_hop:
        raise InputError(f"model.frame_length must be a multiple of the front end's {mel_hop / rate} s.")
    return FrameGrid(rate, hop, round(clip_seconds * rate) // hop)
