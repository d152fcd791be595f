"""PMAM's encoder: a backbone and a CNN, merged on one frame grid."""

import torch
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import PmamSettings
from pmam_plugin.errors import InputError
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.dropout import Dropout
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.cnn import CNNS
from pmam_plugin.models.local_windows import average_over_windows
from pmam_plugin.models.network import embedding_source
from pmam_plugin.models.pooling import AttentionPooling, MeanPooling, resample_time
from pmam_plugin.models.position_norm import PositionNorm


class Encoder(nn.Module):
    """The dual-branch encoder of the paper's section II: `mel[B,M,bands]` to latent frames `[B,T,width]`.

    The backbone's tokens are pooled over frequency by attention and upsampled. They and the CNN's frames are projected
    to one width and summed, which gives the z of equations 1 and 2.

    Args:
        backbone: The pretrained branch. Its front end makes the mel.
        settings: The rest of the architecture.
        clip_seconds: The length of the clips that it will take, from which `grid` follows.
    """

    def __init__(self, backbone: Backbone, settings: PmamSettings, clip_seconds: float) -> None:
        super().__init__()
        takes_embeddings = embedding_source(settings, backbone) is not None
        if takes_embeddings and settings.local_windows:
            raise InputError("Local windows need the backbone itself, not embeddings. Set model.local_windows=null.")
        backbone.check_clip_length(clip_seconds)
        self.backbone = backbone
        self.grid = _frame_grid(backbone, settings.frame_length, clip_seconds)
        self.windows = settings.local_windows

        # Embeddings come pooled over frequency, and normalised by position if they are to be.
        by_position = settings.feature_norm == "position" and not takes_embeddings
        self.norm = PositionNorm(self._feature_shape()) if by_position else nn.LayerNorm(backbone.width)
        self.frequency_pooling: nn.Module
        if backbone.frequency_patches == 1 or takes_embeddings:
            self.frequency_pooling = nn.Identity()
        elif settings.frequency_pooling == "mean":
            self.frequency_pooling = MeanPooling()
        else:
            self.frequency_pooling = AttentionPooling(backbone.width, settings.pooling_heads)
        self.dropout = Dropout(settings.feature_dropout)
        projects = settings.projection == "always" or backbone.width != settings.width
        self.backbone_projection = nn.Linear(backbone.width, settings.width) if projects else nn.Identity()

        self.cnn = None
        if settings.cnn:
            mel_frames = self.grid.samples // backbone.front_end.hop
            self.cnn = CNNS[settings.cnn.name](mel_frames, backbone.front_end.bands, settings.cnn)
            self.cnn_projection = nn.Linear(self.cnn.width, settings.width)
            self.cnn_weight = nn.Parameter(torch.tensor(0.5))

    def forward(self, mel: Tensor | None, features: Tensor | None = None, window_step: float | None = None) -> Tensor:
        """Latent frames `[B,T,width]`, with local windows if `window_step` gives the seconds between them.

        `features` is the backbone's output, if the caller has it. With those and no CNN, `mel` may be None.
        """
        if features is None:
            features = self.backbone(mel)
        if self.windows and window_step:
            assert mel is not None
            both = (self.pooled_frames(features) + self.local_frames(mel, window_step)) / 2
            frames = self.backbone_projection(self.dropout(both))
        else:
            frames = self._projected_frames(features)
        if self.cnn is not None:
            frames = frames + self.cnn_weight * resample_time(self.cnn_projection(self.cnn(mel)), self.grid.frames)
        return frames

    def pool(self, features: Tensor) -> Tensor:
        """The backbone's `features`, normalised and pooled over frequency: `[B,S,D]`."""
        return self.frequency_pooling(self.norm(features))

    def pooled_frames(self, features: Tensor) -> Tensor:
        """The backbone's branch before its projection, `[B,T,D]`."""
        return resample_time(self.pool(features), self.grid.frames)

    def averaged_frames(self, features: Tensor) -> Tensor:
        """The same with a plain mean over frequency, which needs no training."""
        normalised = self.norm(features)
        return resample_time(normalised.mean(2) if normalised.ndim == 4 else normalised, self.grid.frames)

    def local_frames(self, mel: Tensor, step: float) -> Tensor:
        """`pooled_frames`, from local windows that are `step` seconds apart."""
        assert self.windows
        return average_over_windows(self.backbone, self.pool, mel, self.grid, self.windows, step)

    @compilable
    def _projected_frames(self, features: Tensor) -> Tensor:
        # Both steps are linear, so projecting before the upsampling is the same and cheaper.
        return resample_time(self.backbone_projection(self.dropout(self.pool(features))), self.grid.frames)

    @torch.no_grad()
    def _feature_shape(self) -> torch.Size:
        return self.backbone(self.backbone.front_end(torch.zeros(1, self.grid.samples))).shape[1:]


def _frame_grid(backbone: Backbone, frame_length: float, clip_seconds: float) -> FrameGrid:
    sample_rate = backbone.front_end.sample_rate
    mel_hop = backbone.front_end.hop
    hop = round(frame_length * sample_rate)
    if hop < mel_hop or hop % mel_hop:
        raise InputError(f"model.frame_length must be a multiple of the front end's {mel_hop / sample_rate} s.")
    return FrameGrid(sample_rate, hop, round(clip_seconds * sample_rate) // hop)
