"""What every network offers, so that one trainer and one detector serve them all."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pmam_plugin.config.model import CrnnSettings, PmamSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.frames import FrameGrid
from pmam_plugin.hardware import full_precision
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.front_ends import FrontEnd
from pmam_plugin.models.pooling import resample_time


class Output(NamedTuple):
    """Probabilities, in fp32."""

    frames: Tensor  # [B,T,C]
    clip: Tensor  # [B,C], pooled from the frames
    tags: Tensor | None = None  # [B,C], from a tagging branch


class Detection(NamedTuple):
    logits: Tensor  # [B,T,C]
    attention: Tensor | None = None  # each frame's weight in the clip score; None weights it by its own score


class Trunk(nn.Module):
    """The part of a network that knows nothing of the classes."""

    settings: PmamSettings | CrnnSettings
    clip_seconds: float
    grid: FrameGrid

    @property
    def backbone(self) -> Backbone:
        raise NotImplementedError

    @property
    def front_end(self) -> FrontEnd:
        return self.backbone.front_end

    def mel(self, audio: Tensor) -> Tensor:
        """A whole number of mel frames for each frame of the grid."""
        return self.front_end(audio)

    def align(self, embeddings: Tensor) -> Tensor:
        """Stored embeddings `[B,S,D]` as the network takes them, one for each frame of the grid."""
        return resample_time(embeddings, self.grid.frames)

    def inputs(self, batch: Batch) -> tuple[Tensor, Batch]:
        """The mel and the batch, ready to be augmented."""
        stored = None if batch.embeddings is None else self.align(batch.embeddings)
        return self.mel(batch.audio), batch._replace(embeddings=stored)

    def fit_position_norm(self, batches: Iterable[Batch], add_up: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def hold_pretrained(self) -> None:
        """Freeze what fine-tuning never changes."""
        raise NotImplementedError


class Network(nn.Module):
    """A trunk with linear heads."""

    trunk: Trunk

    def __init__(self, trunk: Trunk, classes: Sequence[str], **head_widths: int) -> None:
        super().__init__()
        self.trunk, self.classes = trunk, tuple(classes)
        self.heads = nn.ModuleDict({name: nn.Linear(width, len(classes)) for name, width in head_widths.items()})

    def forward(self, mel: Tensor, batch: Batch, *, as_teacher: bool = False) -> Output:
        """In training. Of `batch`, only `valid`, `class_mask` and `embeddings` are read."""
        raise NotImplementedError

    def detect(self, audio: Tensor, valid: Tensor, embeddings: Tensor | None = None) -> Detection:
        """At inference. Stored `embeddings` have been through `trunk.align`."""
        raise NotImplementedError

    def classify(self, head: str, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.heads[head](features.to(torch.float32))
