"""What every network offers, so that one trainer and one detector serve them all."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import CrnnSettings, PmamSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.hardware import full_precision
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.front_ends import FrontEnd
from pmam_plugin.models.pooling import resample_time
from pmam_plugin.models.position_norm import PositionNorm


class Output(NamedTuple):
    """Probabilities, in fp32."""

    frames: Tensor  # [B,T,C]
    clip: Tensor  # [B,C], pooled from the frames
    tags: Tensor | None = None  # [B,C], from a tagging branch


class Detection(NamedTuple):
    logits: Tensor  # [B,T,C]
    attention: Tensor | None = None  # each frame's weight in the clip score; None weights it by its own score


def fit_length(sequence: Tensor, length: int) -> Tensor:
    """Cut `[B,S,D]` short, or repeat its last step."""
    if sequence.shape[1] >= length:
        return sequence[:, :length]
    return torch.cat([sequence, sequence[:, -1:].expand(-1, length - sequence.shape[1], -1)], 1)


class Trunk(nn.Module):
    """The part of a network that knows nothing of the classes.

    One that `embeds` takes its backbone's output as a fixed input, like the audio: a run computes it once, or reads it
    from files, and augmentation shifts and mixes it.
    """

    settings: PmamSettings | CrnnSettings
    clip_seconds: float
    grid: FrameGrid
    embeds: bool
    steps: int  # of the embeddings, once pooled
    embedding_norm: PositionNorm | None

    @property
    def backbone(self) -> Backbone:
        raise NotImplementedError

    @property
    def front_end(self) -> FrontEnd:
        return self.backbone.front_end

    def take_embeddings(self, steps: int, *, embeds: bool = True) -> None:
        self.embeds, self.steps = embeds, steps
        by_position = embeds and self.settings.feature_norm == "position"
        self.embedding_norm = PositionNorm(torch.Size([steps, self.backbone.width])) if by_position else None

    def mel(self, audio: Tensor) -> Tensor:
        """A whole number of mel frames for each frame of the grid."""
        if self.embeds and not self.settings.cnn:  # nothing would read it, so one silent band stands in
            return audio.new_zeros(len(audio), self.grid.frames, 1)
        return self.spectrogram(audio)

    def spectrogram(self, audio: Tensor) -> Tensor:
        return self.front_end(audio)

    @torch.no_grad()
    def embed(self, audio: Tensor) -> Tensor:
        clip = audio[:, : round(self.clip_seconds * self.grid.sample_rate)]
        return resample_time(self.backbone.embed(clip).float(), self.steps)

    def align(self, embeddings: Tensor) -> Tensor:
        """Embeddings `[B,S,D]` as the network takes them, one for each frame of the grid."""
        pooled = resample_time(embeddings, self.steps)
        return fit_length(self.embedding_norm(pooled) if self.embedding_norm else pooled, self.grid.frames)

    def aligned_embeddings(self, audio: Tensor, stored: Tensor | None = None) -> Tensor | None:
        return self.align(self.embed(audio) if stored is None else stored) if self.embeds else None

    def inputs(self, batch: Batch) -> tuple[Tensor, Batch]:
        """The mel and the batch, ready to be augmented."""
        return self.mel(batch.audio), batch._replace(embeddings=self.aligned_embeddings(batch.audio, batch.embeddings))

    def fit_position_norm(self, batches: Iterable[Batch], add_up: Callable[[Tensor], Tensor]) -> None:
        assert self.embedding_norm
        embeddings = (self.embed(batch.audio) if batch.embeddings is None else batch.embeddings for batch in batches)
        self.embedding_norm.fit((resample_time(batch, self.steps) for batch in embeddings), add_up)

    def hold_pretrained(self) -> None:
        """Freeze what fine-tuning never changes."""
        if self.embeds:
            self.backbone.requires_grad_(False).eval()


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
        aligned = self.trunk.aligned_embeddings(audio) if embeddings is None else embeddings
        return self.detect_in(self.trunk.mel(audio), valid, aligned)

    def detect_in(self, mel: Tensor, valid: Tensor, embeddings: Tensor | None) -> Detection:
        raise NotImplementedError

    def classify(self, head: str, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.heads[head](features.to(torch.float32))
