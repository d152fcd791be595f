"""An ImageNet EfficientNet-B0 (Tan and Le, ICML 2019) that reads any band of the spectrum as a picture."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.kernels.folding import Folded
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.backbones.hub import load_timm_weights
from pmam_plugin.models.backbones.inverted_residual import InvertedResidual
from pmam_plugin.models.front_ends import Band, FrontEnd
from pmam_plugin.models.pooling import resample_time

WEIGHTS = "timm/efficientnet_b0.ra_in1k"
STEM = 32
FROZEN_STAGES = 2  # their maps are the largest, so training them would double the time of a step
STRIDES = {1: 4, 2: 8, 4: 16}  # the stages that are read, and how much each has shrunk both axes
SILENCE = 1e-20  # the power that stands for none
DYNAMIC_RANGE = 90 * math.log(10) / 10  # 90 dB, so that 16-bit audio sounds like its source
FLOOR_QUANTILE = 0.25
DENSITY_OUTSIDE_FOCUS = 1 / 3


class _Stage(NamedTuple):
    blocks: int
    expansion: int
    outputs: int
    kernel: int
    stride: int


# Five of seven; the last two see too little of the timing.
STAGES = (
    _Stage(1, 1, 16, 3, 1),
    _Stage(2, 6, 24, 3, 2),
    _Stage(2, 6, 40, 5, 2),
    _Stage(3, 6, 80, 3, 2),
    _Stage(3, 6, 112, 5, 1),
)


def _stages() -> nn.Sequential:
    stages = nn.Sequential()
    inputs = STEM
    for blocks, expansion, outputs, kernel, stride in STAGES:
        stage = nn.Sequential()
        for step in [stride, *[1] * (blocks - 1)]:
            stage.append(InvertedResidual(inputs, inputs * expansion, outputs, inputs // 4, kernel, step))
            inputs = outputs
        stages.append(stage)
    return stages


def band_edges(bands: int, band: Band, focus: Band) -> Tensor:
    """`bands + 2` frequencies across `band`: even on the mel scale within `focus`, and further apart outside it."""
    corners = np.log1p(np.clip([band.lowest, *focus, band.highest], *band) / 700)
    room = np.diff(corners) * [DENSITY_OUTSIDE_FOCUS, 1, DENSITY_OUTSIDE_FOCUS]
    mels = np.interp(np.linspace(0, room.sum(), bands + 2), np.append(0, room.cumsum()), corners)
    return torch.from_numpy(700 * np.expm1(mels)).float()


class BandMel(FrontEnd):
    """The natural logarithm of the power in mel bands. The arguments are `EfficientNet`'s."""

    per_db = math.log(10) / 10

    def __init__(
        self, sample_rate: int, hop: int, window: int, bands: int, band: Band, focus: Band | None = None
    ) -> None:
        if not 0 <= band.lowest < band.highest <= sample_rate / 2:
            raise InputError(
                f"model.backbone.options: a band from {band.lowest:g} to {band.highest:g} Hz does not fit a sample "
                f"rate of {sample_rate} Hz."
            )
        edges = band_edges(bands, band, focus or band)
        frequencies = torch.fft.rfftfreq(window, 1 / sample_rate)
        # No triangle is narrower than the FFT's bins, between which it would be empty.
        half_widths = ((edges[2:] - edges[:-2]) / 2).clamp_min(sample_rate / window)
        triangles = (1 - (frequencies[:, None] - edges[1:-1]).abs() / half_widths).clamp_min(0)
        super().__init__(sample_rate, hop, torch.hann_window(window), triangles / triangles.sum(0))

    def compress(self, power: Tensor) -> Tensor:
        return power.clamp_min(SILENCE).log()


def as_picture(mel: Tensor) -> Tensor:
    """`mel[B,M,bands]` to `[B,3,bands,M]`, with about a photograph's spread whatever the recording's gain.

    The channels are the level relative to the clip's mean, the level relative to the band's noise floor, and the
    band's height. Digital silence, such as padding, counts in neither the mean nor the floor.
    """
    frame_peaks = mel.amax(2, keepdim=True)
    quietest = frame_peaks.amax(1, keepdim=True) - DYNAMIC_RANGE
    audible = frame_peaks > quietest
    mel = mel.maximum(quietest)
    mean = (mel * audible).mean(2, keepdim=True).sum(1, keepdim=True) / audible.sum(1, keepdim=True)
    level = ((mel - mean) * 0.45).clamp_min(-3)

    sampled = audible[:, ::4]  # sorting every frame would cost as much as a layer
    ordered = mel[:, ::4].where(sampled, frame_peaks.amax(1, keepdim=True)).sort(1).values
    rank = (sampled.sum(1, keepdim=True) * FLOOR_QUANTILE).long()
    floor = ordered.gather(1, rank.expand(-1, 1, mel.shape[2]))
    above_floor = ((mel - floor).exp() + 0.3).log() * 0.6 - 0.5

    height = torch.linspace(-1, 1, mel.shape[2], device=mel.device).expand_as(mel)
    picture = torch.stack([level, above_floor, height], 3).permute(0, 3, 2, 1)
    return picture.contiguous(memory_format=torch.channels_last)


class EfficientNet(Backbone):
    """Three of its stages, each projected to `width` and brought back to the mel's frames, and summed.

    A run derives the front end's options from its data, unless they are given.

    Args:
        sample_rate: That of the audio, in hertz.
        hop: The samples between mel frames.
        window: The samples in one FFT.
        bands: The number of mel bands.
        lowest: Where they begin, in hertz.
        highest: Where they end.
        focus: Two frequencies, between which the bands are three times as dense as outside.
        width: That of the output.
    """

    min_seconds = 0.05
    has_free_band = True

    def __init__(
        self,
        sample_rate: int = 32_000,
        hop: int = 320,
        window: int = 512,
        bands: int = 96,
        lowest: float = 0,
        highest: float = 16_000,
        focus: Sequence[float] | None = None,
        width: int = 128,
    ) -> None:
        super().__init__(
            sample_rate=sample_rate,
            hop=hop,
            window=window,
            bands=bands,
            lowest=lowest,
            highest=highest,
            focus=focus,
            width=width,
        )
        self.width = width
        self.front_end = BandMel(
            sample_rate, hop, window, bands, Band(lowest, highest), Band(*sorted(focus)) if focus else None
        )
        stem = nn.Conv2d(3, STEM, 3, 2, 1, bias=False)
        layers = {"conv_stem": stem, "bn1": nn.BatchNorm2d(STEM), "act1": nn.SiLU(inplace=True), "blocks": _stages()}
        self.net = nn.ModuleDict(layers)
        self.net.to(memory_format=torch.channels_last)
        widths = [STAGES[stage].outputs * math.ceil(bands / stride) for stage, stride in STRIDES.items()]
        # The finest stage gives each of its step's frames a projection of its own. They start out alike, or the first
        # prototypes would tell frames apart by their place in a step.
        self.fine = nn.Linear(widths[0], STRIDES[1] * width, bias=False)
        self.fine.weight.data = self.fine.weight.data[:width].repeat(STRIDES[1], 1)
        self.coarse = nn.ModuleList(nn.Linear(inputs, width) for inputs in widths[1:])
        self.dropout = nn.Dropout(0.2)
        self.norm = nn.BatchNorm1d(width)  # what all frames share would otherwise drown their differences
        self._folded = Folded()

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        backbone = cls(**options)
        load_timm_weights(backbone.net, weights or WEIGHTS, setting="model.backbone.weights")
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.net["blocks"].children())

    def settle(self, precision: str) -> None:
        self._folded.keep(self.net, precision)

    def forward(self, mel: Tensor) -> Tensor:
        net: Any = self._folded.instead_of(self.net, mel)
        with torch.no_grad():
            maps = net["act1"](net["bn1"](net["conv_stem"](as_picture(mel))))
        steps = []  # of each stage that is read, `[B,S,bands*channels]`
        for number, stage in enumerate(net["blocks"]):
            with torch.set_grad_enabled(torch.is_grad_enabled() and number >= FROZEN_STAGES):
                maps = stage(maps)
            if number in STRIDES:
                steps.append(self.dropout(maps.permute(0, 3, 2, 1).flatten(2)))

        length = mel.shape[1]
        frames = self.fine(steps[0]).reshape(len(mel), -1, self.width)[:, :length]
        for projection, coarse, stride in zip(self.coarse, steps[1:], list(STRIDES.values())[1:], strict=True):
            frames = frames + resample_time(projection(coarse), coarse.shape[1] * stride)[:, :length]
        return self.norm(frames.flatten(0, 1)).unflatten(0, (len(mel), length))
