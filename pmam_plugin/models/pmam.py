"""The PMAM network: a trunk that pretraining shapes, and classifiers on top of it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.config.model import PmamSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.backbones.base import BackboneOutput
from pmam_plugin.models.backbones.vit import BlockStack
from pmam_plugin.models.backbones.wrapped import Wrapped
from pmam_plugin.models.context import CONTEXT_NETWORKS
from pmam_plugin.models.encoder import Encoder
from pmam_plugin.models.front_ends import BaselineMel, FrontEnd
from pmam_plugin.models.network import Detection, Network, Output, Trunk
from pmam_plugin.models.pooling import AttentionPooling, linear_softmax
from pmam_plugin.models.position_norm import PositionNorm

Layer = Literal["backbone", "pooled", "encoder"]


class Encoding(NamedTuple):
    """What a trunk makes of a batch before the context network."""

    frames: Tensor  # [B,T,width]
    summary: Tensor | None  # [B,D], for a tagging branch


class PmamTrunk(Trunk):
    """The encoder, the context network and the tagging branch's pooling."""

    settings: PmamSettings

    def __init__(self, settings: PmamSettings, clip_seconds: float, backbone: Backbone) -> None:
        encoder = Encoder(backbone, settings, clip_seconds)
        super().__init__(settings, clip_seconds, backbone, encoder.grid, embedding_steps=encoder.grid.frames)
        self.encoder = encoder
        self.context = CONTEXT_NETWORKS[settings.context.name](settings.width, settings.context)
        self.tag_pooling = None
        if settings.tagging_branch:
            self.tag_pooling = AttentionPooling(backbone.width, settings.tagging_heads or settings.pooling_heads)

    @classmethod
    def around(
        cls,
        module: nn.Module,
        *,
        as_image: bool = False,
        front_end: FrontEnd | None = None,
        clip_seconds: float = 10,
        **settings: Any,
    ) -> Self:
        """A trunk whose encoder is your module, and a projection of its frames.

        Args:
            module: It maps `mel[B,M,bands]` to `[B,S,D]`, with S steps that cover the clip evenly. It is not copied.
            as_image: It maps `[B,1,M,bands]` to `[B,channels,S,fewer bands]` instead, as the stock CRNN's CNN does.
            front_end: By default the baseline's mel, scaled as the stock trainer scales it.
            clip_seconds: The length of the clips.
            settings: Those of `model`, such as `width`. By default a frame is four hops, or 64 ms for the baseline.
        """
        front_end = front_end or BaselineMel()
        defaults = {"cnn": None, "tagging_branch": False, "frame_length": 4 * front_end.hop / front_end.sample_rate}
        backbone = Wrapped(module, front_end, clip_seconds, as_image)
        return cls(PmamSettings.model_validate(defaults | settings), clip_seconds, backbone)

    @property
    def backbone(self) -> Backbone:
        return self.encoder.backbone

    def forward(self, batch: Batch, window_step: float | None = None, adapted_blocks: int = 0) -> Encoding:
        """Encode a batch from `prepare`. The caller runs `context`, as pretraining masks the frames first.

        `window_step` is as for `Encoder`. `adapted_blocks` is what `frozen_tokens` was given, if the batch has tokens.
        """
        features = self._backbone_output(batch, adapted_blocks)
        frames = self.encoder(batch.mel, features.frames, window_step)
        if self.tag_pooling is None:
            return Encoding(frames, None)
        patches = features.for_tagging
        valid_steps = F.adaptive_max_pool1d(batch.valid.float(), patches.shape[1]) > 0
        valid_patches = valid_steps.repeat_interleave(patches.shape[2] if patches.ndim == 4 else 1, 1)
        return Encoding(frames, self.tag_pooling(patches.flatten(1, -2), valid_patches))

    def backbone_features(self, batch: Batch) -> Tensor:
        """The backbone's frames for a batch from `prepare`, or the embeddings that stand for them."""
        return self.backbone(batch.mel) if batch.embeddings is None else batch.embeddings

    def frames_at(self, layer: Layer, batch: Batch) -> Tensor:
        """Frames `[B,T,D]` to cluster, for a batch as a dataset gives it.

        `backbone` is averaged over frequency, `pooled` has the learned pooling, and `encoder` is merged with the CNN.
        """
        batch = self.prepare(batch)
        features = self.backbone_features(batch)
        if layer == "backbone":
            return self.encoder.averaged_frames(features)
        if layer == "pooled":
            return self.encoder.pooled_frames(features)
        return self.encoder(batch.mel, features)

    @property
    def has_frozen_tokens(self) -> bool:
        return self.embedding_source is None and isinstance(self.backbone, BlockStack)

    def frozen_tokens(self, audio: Tensor, adapted_blocks: int) -> Tensor:
        """`[B,P,D]` for `Batch.tokens`: the output of the blocks that stay frozen while the last ones are adapted."""
        backbone = self.backbone
        assert isinstance(backbone, BlockStack)
        return backbone.run_blocks(backbone.tokens(self.mel(audio)), 0, backbone.frozen_blocks(adapted_blocks))

    def attended_frames(self, valid: Tensor) -> Tensor:
        return torch.ones_like(valid) if self.settings.padding == "silence" else valid

    def fit_position_norm(self, batches: Iterable[Batch], add_up: Callable[[Tensor], Tensor]) -> None:
        if isinstance(self.encoder.norm, PositionNorm):
            self.encoder.norm.fit((self.backbone(self.prepare(batch).mel) for batch in batches), add_up)
        else:
            super().fit_position_norm(batches, add_up)

    def hold_pretrained(self) -> None:
        super().hold_pretrained()
        if self.encoder.cnn is not None:
            self.encoder.cnn_weight.requires_grad_(False)

    def pooling_modules(self) -> list[nn.Module]:
        return [module for module in (self.encoder.norm, self.tag_pooling) if module is not None]

    def _backbone_output(self, batch: Batch, adapted_blocks: int) -> BackboneOutput:
        if batch.embeddings is not None:
            return BackboneOutput(batch.embeddings, batch.embeddings)
        assert batch.mel is not None
        if batch.tokens is None:
            return self.backbone.frames_and_tagging_input(batch.mel)
        assert isinstance(self.backbone, BlockStack)
        return self.backbone.resume(batch.tokens.float(), self.backbone.frozen_blocks(adapted_blocks), batch.mel)


class Pmam(Network):
    """A classifier of the context network's frames, and one of the tagging branch's summary."""

    trunk: PmamTrunk

    def __init__(self, trunk: PmamTrunk, classes: Sequence[str]) -> None:
        tags = {"tags": trunk.backbone.width} if trunk.settings.tagging_branch else {}
        super().__init__(trunk, classes, frames=trunk.settings.width, **tags)

    def forward(self, batch: Batch, *, as_teacher: bool = False) -> Output:
        windows = self.trunk.settings.local_windows
        window_step = windows.teacher_step if windows and as_teacher and self._uses_local_windows else None
        encoding = self.trunk(batch, window_step)
        frames = self.classify("frames", self.trunk.context(encoding.frames, batch.valid)).sigmoid()
        tags = None if encoding.summary is None else self.classify("tags", encoding.summary).sigmoid()
        return Output(frames, linear_softmax(frames, batch.valid), tags)

    def frame_logits(
        self, mel: Tensor | None, valid: Tensor, embeddings: Tensor | None, *, local_windows: bool
    ) -> Tensor:
        """`[B,T,C]`, without the tagging branch, which spares PaSST its last blocks."""
        windows = self.trunk.settings.local_windows
        frames = self.trunk.encoder(mel, embeddings, windows.inference_step if windows and local_windows else None)
        return self.classify("frames", self.trunk.context(frames, valid))

    def _detect(self, mel: Tensor | None, valid: Tensor, embeddings: Tensor | None) -> Detection:
        return Detection(self.frame_logits(mel, valid, embeddings, local_windows=self._uses_local_windows))
