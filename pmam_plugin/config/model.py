"""The settings that describe a network. They are stored with its weights."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pmam_plugin.config.base import Settings, Share


class BackboneSettings(Settings):
    name: str = "passt"
    weights: str | None = None  # a local path or a hub name; None takes the backbone's published weights
    options: dict[str, Any] = {}  # keywords of that backbone's class


class CnnSettings(Settings):
    name: str = "baseline"  # or ffd
    channels: Annotated[list[PositiveInt], Field(min_length=1)] = [16, 32, 64, 128, 128, 128, 128]
    pooling: list[tuple[PositiveInt, PositiveInt]] = [(2, 2)] * 2 + [(1, 2)] * 5  # (time, frequency) by layer
    activation: Literal["context_gating", "glu", "relu"] = "context_gating"
    dropout: Share = 0.5
    momentum: Share = 0.1  # of the batch norms

    @model_validator(mode="after")
    def _one_pooling_a_layer(self) -> Self:
        if len(self.channels) != len(self.pooling):
            raise ValueError("channels and pooling need one entry for each layer")
        return self


class ContextSettings(Settings):
    name: str = "transformer_xl"
    blocks: PositiveInt = 3
    heads: PositiveInt = 12
    mlp_ratio: PositiveFloat = 1.0
    convolution_frames: NonNegativeInt = 0  # a residual convolution this long comes before the blocks


class LocalWindowSettings(Settings):
    length: PositiveFloat = 5.12
    teacher_step: PositiveFloat = 0.49
    inference_step: PositiveFloat = 0.31

    @model_validator(mode="after")
    def _windows_leave_no_gap(self) -> Self:
        if max(self.teacher_step, self.inference_step) > self.length:
            raise ValueError("a step cannot be longer than the window")
        return self


class PmamSettings(Settings):
    architecture: Literal["pmam"] = "pmam"
    backbone: BackboneSettings = BackboneSettings()
    feature_norm: Literal["layer", "position"] = "layer"  # `position` removes the corpus mean at each time step
    embed_once: bool = False  # the backbone is frozen and hears each clip once, before any augmentation
    feature_dropout: Share = 0.0
    tagging_branch: bool = True  # a clip-level classifier on the backbone, for an auxiliary loss
    pooling_heads: PositiveInt = 6
    cnn: CnnSettings | None = CnnSettings()
    width: PositiveInt = 384
    frame_length: PositiveFloat = 0.01
    context: ContextSettings = ContextSettings()
    local_windows: LocalWindowSettings | None = None

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.context.heads or self.width % 2:
            raise ValueError("width must be even and a multiple of context.heads")
        if self.local_windows and self.feature_norm == "position":
            raise ValueError("local_windows needs feature_norm=layer, as position statistics are those of whole clips")
        return self


class CrnnSettings(Settings):
    """The defaults are the DCASE 2024 baseline's."""

    architecture: Literal["crnn"] = "crnn"
    backbone: BackboneSettings = BackboneSettings(name="stored")  # always frozen
    feature_norm: Literal["none", "position"] = "none"
    cnn: CnnSettings | None = CnnSettings(activation="glu", dropout=0.2, momentum=0.99)
    recurrent_layers: PositiveInt = 2
    recurrent_width: PositiveInt = 192  # in each direction
    dropout: Share = 0.2
    dropped_stretch: NonNegativeFloat = 1.024  # in training, up to this much of each branch is zeroed


ModelSettings = Annotated[PmamSettings | CrnnSettings, Field(discriminator="architecture")]
