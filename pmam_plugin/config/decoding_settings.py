"""The settings that turn a network's output into events, and that choose among them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from pmam_plugin.config.common import Settings, Share

Parameters = dict[str, NonNegativeFloat]


class DecodeSettings(Settings):
    """From a network's logits to a recording's raw scores. They are stored with the detector."""

    temperature: PositiveFloat = 0.5
    """The logits are divided by this before the sigmoid."""
    clip_score: Literal["multiply", "minimum", "only", "ignore"] = "multiply"
    """What a class's clip score does to its frame scores. `minimum` is weak prediction masking, and `only` weak SED."""
    clip_threshold: Share = 0.0
    """A class whose clip score is lower is switched off."""
    overlap: Annotated[float, Field(ge=0, le=0.5)] = 0.5
    """The share of a window that the next one covers too, in recordings longer than a clip. Less is faster."""


class PostprocessorSettings(Settings):
    """One post-processor's parameters. For a class, `fixed` comes before `candidates`, and that before `grid`."""

    tune: bool = True
    """Choose among the candidates on synth_val, class by class. Otherwise each class takes its first."""
    grid: dict[str, Annotated[list[NonNegativeFloat], Field(min_length=1)]] = {}
    """By parameter, the values whose combinations replace the usual candidates. A median of length 0 is no filter."""
    candidates: dict[str, Annotated[list[Parameters], Field(min_length=1)]] = {}
    """By class, the sets of parameters to try. The first is the class's default."""
    fixed: dict[str, Parameters] = {}
    """By class, parameters that tuning leaves alone."""


class SelectionSettings(Settings):
    """How validation chooses the epoch, each class's filter and the default post-processor."""

    score: Literal["auto", "psds1", "map_and_psds1"] = "auto"
    """`psds1` is the published criterion. `map_and_psds1` is the mean of event mAP and the classes' own PSDS1, which
    neither collapses to 0 on hard data nor saturates on easy data. `auto` takes `psds1` for DESED's classes alone."""
    margin: NonNegativeFloat = 1.0
    """Under `map_and_psds1`, a class leaves its first filter only for one that scores higher by this much divided by
    the number of its validation events."""
    threshold: Share = 0.5
    """The threshold of a class that validation cannot tune, as it has no events there or none is ever hit."""
    threshold_weight: NonNegativeFloat = 0
    """A tuned threshold is averaged with `threshold`, which counts for this many of the class's validation events."""
    ensemble: Literal["auto", "mean", "product"] = "auto"
    """How several networks' scores become one. In a `product`, validation gives each a power, down to none. `auto`
    takes the published `mean` wherever PSDS1 alone is the score."""
    try_without_clip_score: bool = False
    """Also validate with `decode.clip_score=ignore`, and take that unless the clip score is clearly better."""
