"""The settings that describe a network. They are stored with its weights, and lengths are in seconds.

A stored model that lacks a setting takes its default, so a default must never change.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pmam_plugin.config.common import Settings, Share


class BackboneSettings(Settings):
    """The pretrained encoder."""

    name: str = "passt"
    """`passt`, `atst`, `beats`, `ast`, `whisper`, `efficientnet`, `whisper_resnet`, `stored`, `tiny` or a plugin."""
    weights: str | None = None
    """A local path, or the name of a published checkpoint. Null takes the backbone's usual weights."""
    options: dict[str, Any] = {}
    """Keywords of that backbone's class, such as `layers`."""


class CnnSettings(Settings):
    """The convolutional branch."""

    name: str = "baseline"
    """`baseline`, `ffd` for full-frequency dynamic convolutions, or a plugin's."""
    channels: Annotated[list[PositiveInt], Field(min_length=1)] = [16, 32, 64, 128, 128, 128, 128]
    """The width of each layer."""
    pooling: list[tuple[PositiveInt, PositiveInt]] = [(2, 2)] * 2 + [(1, 2)] * 5
    """Each layer's average pooling, as [time, frequency]."""
    activation: Literal["context_gating", "glu", "relu"] = "context_gating"
    """What follows each batch norm."""
    dropout: Share = 0.5
    """The dropout in each layer."""
    momentum: Share = 0.1
    """The last batch's share in the batch norms' running statistics."""

    @model_validator(mode="after")
    def _one_pooling_a_layer(self) -> Self:
        if len(self.channels) != len(self.pooling):
            raise ValueError("channels and pooling need one entry for each layer")
        return self


class ContextSettings(Settings):
    """The context network, which relates the frames to each other."""

    name: str = "transformer_xl"
    """`transformer_xl` has pre-norm blocks, and `released_xl` is the PMAM authors' variant of it. Or a plugin's."""
    blocks: PositiveInt = 3
    """The number of Transformer blocks."""
    heads: PositiveInt = 12
    """Attention heads. They must divide the width."""
    mlp_ratio: PositiveFloat = 1.0
    """The width of each block's MLP, as a multiple of the network's."""
    convolution_frames: NonNegativeInt = 0
    """The length in frames of a residual convolution before the blocks. 0 leaves it out."""


class LocalWindowSettings(Settings):
    """Short overlapping windows, whose backbone features are averaged with the whole clip's."""

    length: PositiveFloat = 5.12
    """The length of a window."""
    teacher_step: PositiveFloat = 0.49
    """The time between windows for the teacher, once the whole model is fine-tuned."""
    inference_step: PositiveFloat = 0.31
    """The time between windows in validation, testing and prediction."""
    layout: Literal["flush", "released"] = "flush"
    """`flush` ends the last window with the clip. `released` cuts it short, and no window reaches the last frames."""

    @model_validator(mode="after")
    def _windows_leave_no_gap(self) -> Self:
        if max(self.teacher_step, self.inference_step) > self.length:
            raise ValueError("a step cannot be longer than the window")
        return self


class PmamSettings(Settings):
    """PMAM's network: a backbone and a CNN, then a context network."""

    architecture: Literal["pmam"] = "pmam"
    """`pmam` or `crnn`, each with its own settings."""
    backbone: BackboneSettings = BackboneSettings()
    """The pretrained encoder."""
    feature_norm: Literal["layer", "position"] = "layer"
    """How the backbone's features are normalised. `position` removes the corpus mean at each time step."""
    embed_once: bool = False
    """Freeze the backbone and run it once on each clip. Shifts and mixup then act on its output."""
    feature_dropout: Share = 0.0
    """Dropout on the backbone's features."""
    frequency_pooling: Literal["attention", "mean"] = "attention"
    """How a backbone's patches are pooled over frequency."""
    pooling_heads: PositiveInt = 6
    """Attention heads of that pooling. They must divide the backbone's width."""
    tagging_branch: bool = True
    """Add a clip-level classifier on the backbone, for an auxiliary loss."""
    tagging_heads: PositiveInt | None = None
    """Attention heads of the tagging branch's pooling. Null takes `pooling_heads`."""
    cnn: CnnSettings | None = CnnSettings()
    """The convolutional branch. Null leaves it out."""
    width: PositiveInt = 384
    """The width of the latent frames and of the context network."""
    projection: Literal["always", "if_needed"] = "always"
    """`if_needed` projects the backbone's features only if their width is not `width` already."""
    frame_length: PositiveFloat = 0.01
    """The length of an output frame, a multiple of the front end's hop."""
    context: ContextSettings = ContextSettings()
    """The context network."""
    padding: Literal["masked", "silence"] = "masked"
    """Whether attention and the losses leave a short clip's padding out, or take it as silence."""
    local_windows: LocalWindowSettings | None = None
    """Short windows that the backbone runs on besides the whole clip. Null turns them off."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.width % self.context.heads or self.width % 2:
            raise ValueError("width must be even and a multiple of context.heads")
        if self.local_windows and self.feature_norm == "position":
            raise ValueError("local_windows needs feature_norm=layer, as position statistics are those of whole clips")
        return self


BASELINE_CNN = CnnSettings(activation="glu", dropout=0.2, momentum=0.99)


class CrnnSettings(Settings):
    """A CRNN on frozen embeddings. The defaults are the DCASE 2024 baseline's."""

    architecture: Literal["crnn"] = "crnn"
    """`pmam` or `crnn`, each with its own settings."""
    backbone: BackboneSettings = BackboneSettings(name="stored")
    """Where the embeddings come from. It is always frozen."""
    feature_norm: Literal["none", "position"] = "none"
    """How the embeddings are normalised. `position` removes the corpus mean at each time step."""
    cnn: CnnSettings | None = BASELINE_CNN
    """The convolutional branch. Null leaves it out."""
    recurrent_layers: PositiveInt = 2
    """The layers of the bidirectional GRU."""
    recurrent_width: PositiveInt = 192
    """The GRU's width in each direction."""
    dropout: Share = 0.2
    """The dropout before and after the GRU."""
    dropped_stretch: NonNegativeFloat = 1.024
    """In training, a stretch of each branch of up to this length is zeroed."""

    @field_validator("cnn", mode="before")
    @classmethod
    def _fill_in_from_the_baseline(cls, cnn: object) -> object:
        """`CnnSettings`' own defaults are PMAM's."""
        return BASELINE_CNN.model_dump() | cnn if isinstance(cnn, dict) else cnn


ModelSettings = Annotated[PmamSettings | CrnnSettings, Field(discriminator="architecture")]


class LinearSettings(Settings):
    """A linear classifier on a backbone's frames, as PretrainedSED publishes them. No run trains one."""

    architecture: Literal["linear"] = "linear"
    backbone: BackboneSettings
    frame_length: PositiveFloat
    feature_norm: ClassVar[str] = "none"
    cnn: ClassVar[None] = None


NetworkSettings = PmamSettings | CrnnSettings | LinearSettings
"""Those of any network that can be stored."""
