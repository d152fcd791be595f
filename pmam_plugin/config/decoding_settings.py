"""The settings that turn a network's output into events."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from pmam_plugin.config.base import Settings, Share


class DecodeSettings(Settings):
    temperature: PositiveFloat = 0.5
    # What a class's clip score does to its frame scores. `minimum` is weak prediction masking, and `only` weak SED.
    clip_score: Literal["multiply", "minimum", "only", "ignore"] = "multiply"
    clip_threshold: Share = 0.0  # a class whose clip score is lower is switched off


class PostprocessorSettings(Settings):
    tune: bool = True  # on synth_val, class by class
    grid: dict[str, Annotated[list[PositiveFloat], Field(min_length=1)]] = {}  # values to try instead of the usual ones
    fixed: dict[str, dict[str, PositiveFloat]] = {}  # parameters by class, which tuning leaves alone
