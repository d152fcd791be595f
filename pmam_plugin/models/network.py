"""What every network offers, so that one trainer and one detector serve them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import NetworkSettings, PmamSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.hardware import full_precision
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.backbones.stored import Stored
from pmam_plugin.models.front_ends import FrontEnd
from pmam_plugin.models.pooling import fit_length, resample_time
from pmam_plugin.models.position_norm import PositionNorm

EmbeddingSource = Literal["backbone", "files"]


class Output(NamedTuple):
    """What a network gives in training: probabilities, in fp32."""

    frames: Tensor  # [B,T,C]
    clip: Tensor  # [B,C], pooled from the frames
    tags: Tensor | None = None  # [B,C], from a tagging branch


class Detection(NamedTuple):
    """What a network gives at inference, before decoding."""

    logits: Tensor  # [B,T,C]
    attention: Tensor | None = None  # each frame's weight in the clip score; None weights it by its own score


def embedding_source(settings: NetworkSettings, backbone: Backbone) -> EmbeddingSource | None:
    """Where a network's embeddings come from, or None if it takes none."""
    if isinstance(backbone, Stored):
        return "files"
    if not isinstance(settings, PmamSettings) or settings.embed_once:
        return "backbone"
    return None


class Trunk(nn.Module):
    """The part of a network that knows nothing of the classes.

    With an `embedding_source`, the backbone's output is a fixed input, like the audio, and augmentation shifts and
    mixes it. It comes from the frozen `backbone`, for a run to compute once, or from the baseline's `files`.
    `embedding_steps` is its length once pooled over time.
    """

    embedder: Backbone  # a subclass sets it, unless it keeps its backbone elsewhere
    pads_last_window = False  # a recording's last window goes on in silence, where others move back to end with it

    def __init__(
        self, settings: NetworkSettings, clip_seconds: float, backbone: Backbone, grid: FrameGrid, embedding_steps: int
    ) -> None:
        super().__init__()
        self.settings = settings
        self.clip_seconds = clip_seconds
        self.grid = grid
        self.embedding_source = embedding_source(settings, backbone)
        self.embedding_steps = embedding_steps
        self.embedding_norm = None
        if self.embedding_source and settings.feature_norm == "position":
            self.embedding_norm = PositionNorm(torch.Size([embedding_steps, backbone.width]))

    @property
    def backbone(self) -> Backbone:
        """The pretrained encoder."""
        return self.embedder

    @property
    def front_end(self) -> FrontEnd:
        """What makes the mel that the trunk reads."""
        return self.backbone.front_end

    @property
    def reads_mel(self) -> bool:
        """If not, a batch that has its embeddings needs no audio."""
        return self.embedding_source is None or self.settings.cnn is not None

    @property
    def has_frozen_tokens(self) -> bool:
        """Whether the output of the backbone's first blocks can be stored."""
        return False

    def prepare(self, batch: Batch, *, random_mel_edges: bool = False) -> Batch:
        """A dataset's batch, with the mel and the embeddings that this trunk reads. Augmentation comes next."""
        mel = batch.mel  # a dataset may have made it, and then need not give the audio
        if mel is None and self.reads_mel:
            whole_frames = self.grid.samples // self.front_end.hop  # the baseline's front end gives one more
            mel = self.mel(batch.audio, random_edges=random_mel_edges)[:, :whole_frames]
        embeddings = self.align(self._embeddings_of(batch)) if self.embedding_source else None
        return batch._replace(mel=mel, embeddings=embeddings, valid=self.attended_frames(batch.valid))

    def attended_frames(self, valid: Tensor) -> Tensor:
        """The frames `[B,T]` that the trunk attends to and is trained on, given those that are not padding."""
        return valid

    def mel(self, audio: Tensor, *, random_edges: bool = False) -> Tensor:
        """`audio[B,N]` to `[B,M,bands]`, with a whole number of mel frames for each frame of the grid."""
        return self.front_end.with_random_edges(audio) if random_edges else self.front_end(audio)

    @torch.no_grad()
    def embed(self, audio: Tensor) -> Tensor:
        """`audio[B,N]` to the embeddings `[B,embedding_steps,D]` that a run stores."""
        clip = audio[:, : round(self.clip_seconds * self.grid.sample_rate)]
        return resample_time(self.backbone.embed(clip).float(), self.embedding_steps)

    def align(self, embeddings: Tensor) -> Tensor:
        """Embeddings `[B,S,D]` as the network takes them, one for each frame of the grid."""
        pooled = resample_time(embeddings, self.embedding_steps)
        return fit_length(self.embedding_norm(pooled) if self.embedding_norm else pooled, self.grid.frames)

    def fit_position_norm(self, batches: Iterable[Batch], add_up: Callable[[Tensor], Tensor]) -> None:
        """Gather the statistics of `feature_norm=position`. `add_up` sums a tensor over the processes."""
        assert self.embedding_norm
        embeddings = (resample_time(self._embeddings_of(batch), self.embedding_steps) for batch in batches)
        self.embedding_norm.fit(embeddings, add_up)

    def hold_pretrained(self) -> None:
        """Freeze what fine-tuning never changes."""
        if self.embedding_source:
            self.backbone.requires_grad_(False).eval()

    def pooling_modules(self) -> list[nn.Module]:
        """The feature norm and the tagging branch's pooling, which some recipes train as they do the classifiers."""
        return []

    def _embeddings_of(self, batch: Batch) -> Tensor:
        return self.embed(batch.audio) if batch.embeddings is None else batch.embeddings


class Network(nn.Module):
    """A trunk with a linear classifier for each of the `head_widths`."""

    trunk: Trunk

    def __init__(self, trunk: Trunk, classes: Sequence[str], **head_widths: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.classes = tuple(classes)
        self.heads = nn.ModuleDict({name: nn.Linear(width, len(classes)) for name, width in head_widths.items()})
        self._uses_local_windows = True

    def forward(self, batch: Batch, *, as_teacher: bool = False) -> Output:
        """In training, for a batch from `trunk.prepare`. Its labels are not read."""
        raise NotImplementedError

    def detect(self, audio: Tensor, valid: Tensor, embeddings: Tensor | None = None) -> Detection:
        """At inference, for `audio[B,N]` whose frames `valid[B,T]` are not padding.

        Stored `embeddings` must have been through `trunk.align`.
        """
        trunk = self.trunk
        if trunk.embedding_source and embeddings is None:
            embeddings = trunk.align(trunk.embed(audio))
        return self._detect(trunk.mel(audio) if trunk.reads_mel else None, trunk.attended_frames(valid), embeddings)

    def detect_batch(self, batch: Batch) -> Detection:
        """`detect`, for a batch as a dataset gives it."""
        batch = self.trunk.prepare(batch)
        return self._detect(batch.mel, batch.valid, batch.embeddings)

    @contextmanager
    def without_local_windows(self) -> Iterator[None]:
        """Inside, the backbone runs only on whole clips."""
        before = self._uses_local_windows
        self._uses_local_windows = False
        try:
            yield
        finally:
            self._uses_local_windows = before

    def classify(self, head: str, features: Tensor) -> Tensor:
        """That classifier's logits, in fp32."""
        with full_precision(features):
            return self.heads[head](features.to(torch.float32))

    def _detect(self, mel: Tensor | None, valid: Tensor, embeddings: Tensor | None) -> Detection:
        raise NotImplementedError
