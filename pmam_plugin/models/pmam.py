"""The PMAM network: a trunk that pretraining shapes, and classifiers on top of it."""

from collections.abc import Callable, Iterable, Sequence

import torch.nn.functional as F
from torch import Tensor

from pmam_plugin.config.model import PmamSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.backbones.vit import BlockStack
from pmam_plugin.models.context import CONTEXT_NETWORKS
from pmam_plugin.models.encoder import Encoder
from pmam_plugin.models.network import Detection, Network, Output, Trunk
from pmam_plugin.models.pooling import AttentionPooling, linear_softmax
from pmam_plugin.models.position_norm import PositionNorm


class PmamTrunk(Trunk):
    """The encoder, the context network and the tagging branch's pooling."""

    settings: PmamSettings

    def __init__(self, settings: PmamSettings, clip_seconds: float, backbone: Backbone) -> None:
        super().__init__()
        self.settings, self.clip_seconds = settings, clip_seconds
        self.encoder = Encoder(backbone, settings, clip_seconds)
        self.context = CONTEXT_NETWORKS[settings.context.name](settings.width, settings.context)
        self.tag_pooling = AttentionPooling(backbone.width, settings.pooling_heads) if settings.tagging_branch else None
        self.grid = self.encoder.grid
        self.take_embeddings(self.grid.frames, embeds=self.encoder.embeds)

    @property
    def backbone(self) -> Backbone:
        return self.encoder.backbone

    def encode(
        self, mel: Tensor, batch: Batch, window_step: float | None = None, adapted_blocks: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Latent frames `[B,T,D]` for the context network, and a summary `[B,D']` of each clip for tagging."""
        if batch.embeddings is not None:
            features = patches = batch.embeddings
        elif batch.tokens is not None:
            assert isinstance(self.backbone, BlockStack)
            frozen = self.backbone.frozen_blocks(adapted_blocks)
            features, patches = self.backbone.resume(batch.tokens.float(), frozen, mel)
        else:
            features, patches = self.backbone.frames_and_tagging_input(mel)
        latent = self.encoder(mel, features, window_step)
        if self.tag_pooling is None:
            return latent, None
        valid_steps = F.adaptive_max_pool1d(batch.valid.float(), patches.shape[1]) > 0
        valid_patches = valid_steps.repeat_interleave(patches.shape[2] if patches.ndim == 4 else 1, 1)
        return latent, self.tag_pooling(patches.flatten(1, -2), valid_patches)

    def fit_position_norm(self, batches: Iterable[Batch], add_up: Callable[[Tensor], Tensor]) -> None:
        if isinstance(self.encoder.norm, PositionNorm):
            self.encoder.norm.fit((self.backbone(self.mel(batch.audio)) for batch in batches), add_up)
        else:
            super().fit_position_norm(batches, add_up)

    def hold_pretrained(self) -> None:
        super().hold_pretrained()
        if self.encoder.cnn is not None:
            self.encoder.cnn_weight.requires_grad_(False)


class Pmam(Network):
    trunk: PmamTrunk

    def __init__(self, trunk: PmamTrunk, classes: Sequence[str]) -> None:
        tags = {"tags": trunk.backbone.width} if trunk.settings.tagging_branch else {}
        super().__init__(trunk, classes, frames=trunk.settings.width, **tags)

    def forward(self, mel: Tensor, batch: Batch, *, as_teacher: bool = False) -> Output:
        windows = self.trunk.settings.local_windows
        latent, summary = self.trunk.encode(mel, batch, windows.teacher_step if windows and as_teacher else None)
        frames = self.classify("frames", self.trunk.context(latent, batch.valid)).sigmoid()
        tags = None if summary is None else self.classify("tags", summary).sigmoid()
        return Output(frames, linear_softmax(frames, batch.valid), tags)

    def detect_in(self, mel: Tensor, valid: Tensor, embeddings: Tensor | None) -> Detection:
        return Detection(self.frame_logits(mel, valid, embeddings, local_windows=True))

    def frame_logits(self, mel: Tensor, valid: Tensor, embeddings: Tensor | None, *, local_windows: bool) -> Tensor:
        """Without the tagging branch, which spares PaSST its last blocks."""
        windows = self.trunk.settings.local_windows
        latent = self.trunk.encoder(mel, embeddings, windows.inference_step if windows and local_windows else None)
        return self.classify("frames", self.trunk.context(latent, valid))
