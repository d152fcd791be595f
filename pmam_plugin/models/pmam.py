"""The PMAM network: a trunk that pretraining shapes, and classifiers on top of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.config.settings import ModelSettings
from pmam_plugin.hardware import full_precision
from pmam_plugin.models.backbones import Backbone, load_backbone
from pmam_plugin.models.context import CONTEXT_NETWORKS
from pmam_plugin.models.encoder import Encoder
from pmam_plugin.models.pooling import AttentionPooling, linear_softmax


class Output(NamedTuple):
    """Probabilities, in fp32."""

    frames: Tensor  # [B,T,C]
    clip: Tensor  # [B,C], pooled from the frames
    tags: Tensor  # [B,C], from the tagging branch


class Trunk(nn.Module):
    """Everything that knows nothing of the classes: the encoder, the context network and the tagging pooling."""

    def __init__(self, settings: ModelSettings, clip_seconds: float = 10, backbone: Backbone | None = None) -> None:
        """Without a `backbone`, the one that the settings name is loaded with its pretrained weights."""
        super().__init__()
        if backbone is None:
            backbone = load_backbone(settings.backbone)
        self.settings, self.clip_seconds = settings, clip_seconds
        self.encoder = Encoder(backbone, settings, clip_seconds)
        self.context = CONTEXT_NETWORKS[settings.context.name](settings.width, settings.context)
        self.tag_pooling = AttentionPooling(backbone.width, settings.pooling_heads)
        self.grid = self.encoder.grid

    @property
    def backbone(self) -> Backbone:
        return self.encoder.backbone

    def encode(
        self, mel: Tensor, valid: Tensor, embeddings: Tensor | None = None, window_step: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Latent frames `[B,T,D]` for the context network, and a summary `[B,D']` of each clip for tagging."""
        features, patches = (
            self.backbone.frames_and_tagging_input(mel) if embeddings is None else (embeddings, embeddings)
        )
        valid_steps = F.adaptive_max_pool1d(valid.float(), patches.shape[1]) > 0
        valid_patches = valid_steps.repeat_interleave(self.backbone.frequency_patches, 1)
        return self.encoder(mel, features, window_step), self.tag_pooling(patches.flatten(1, -2), valid_patches)


class Pmam(nn.Module):
    def __init__(self, trunk: Trunk, classes: Sequence[str]) -> None:
        super().__init__()
        self.trunk, self.classes = trunk, tuple(classes)
        self.heads = nn.ModuleDict(
            {
                "frames": nn.Linear(trunk.settings.width, len(classes)),
                "tags": nn.Linear(trunk.backbone.width, len(classes)),
            }
        )

    def forward(
        self, mel: Tensor, valid: Tensor, embeddings: Tensor | None = None, *, as_teacher: bool = False
    ) -> Output:
        windows = self.trunk.settings.local_windows
        latent, summary = self.trunk.encode(
            mel, valid, embeddings, windows.teacher_step if windows and as_teacher else None
        )
        frames = self._classify("frames", self.trunk.context(latent, valid)).sigmoid()
        return Output(frames, linear_softmax(frames, valid), self._classify("tags", summary).sigmoid())

    def detect(self, audio: Tensor, valid: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """Frame logits `[B,T,C]` at inference."""
        return self.frame_logits(self.trunk.backbone.front_end(audio), valid, embeddings, local_windows=True)

    def frame_logits(self, mel: Tensor, valid: Tensor, embeddings: Tensor | None, *, local_windows: bool) -> Tensor:
        """Without the tagging branch, which spares PaSST its last blocks."""
        windows = self.trunk.settings.local_windows
        latent = self.trunk.encoder(mel, embeddings, windows.inference_step if windows and local_windows else None)
        return self._classify("frames", self.trunk.context(latent, valid))

    def _classify(self, head: str, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.heads[head](features.to(torch.float32))
