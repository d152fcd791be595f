"""The dynamic filter of full-frequency dynamic convolution (Yue et al., arXiv 2401.04976)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.kernels.band_filter import PADDING, BandFilter, neighbourhood
from pmam_plugin.kernels.switch import is_on

TAPS = 9
TEMPERATURE = 31


def _standardised(kernels: Tensor) -> Tensor:
    """Zero mean and unit spread over the taps, which are the last axis."""
    return F.layer_norm(kernels.float(), (TAPS,), eps=1e-10)


class DynamicFilter(nn.Module):
    """Filters `[B,C,T,F]` by the product of two kernels that it predicts: one for each band, one for each channel."""

    def __init__(self, channels: int, frames: int) -> None:
        super().__init__()
        hidden = max(channels // 4, 4)
        self.across_time = nn.Linear(frames * channels, TAPS)  # a convolution that spans all frames of one band
        self.tap_attention = nn.Sequential(
            nn.Conv1d(channels, hidden, 3, padding=1), nn.ReLU(), nn.Conv1d(hidden, TAPS, 1)
        )
        self.excitation = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels * TAPS))
        self.scale = nn.Parameter(torch.randn(channels, TAPS) * math.sqrt(2 / TAPS))

    def kernels(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """`[B,F,9]` and `[B,C,9]` from `maps[B,T,F,C]`."""
        average = maps.mean(1)
        attention = (self.tap_attention(average.mT).mT / TEMPERATURE).softmax(2)
        by_band = self.across_time(maps.transpose(1, 2).flatten(2)) * attention
        by_channel = self.excitation(average.mean(1)).unflatten(1, (-1, TAPS))
        return _standardised(by_band), _standardised(by_channel) * self.scale

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.permute(0, 2, 3, 1)
        by_band, by_channel = self.kernels(maps)
        kernels = (by_band[:, None, :, None] * by_channel[:, None, None]).to(maps.dtype).movedim(4, 0)
        kernels = kernels.contiguous()  # [9,B,1,F,C]
        if is_on("band_filter"):
            filtered = BandFilter.apply(maps, kernels)
        else:
            taps = zip(neighbourhood(F.pad(maps, PADDING)), kernels, strict=True)
            filtered = sum(neighbours * kernel for neighbours, kernel in taps)
        return filtered.permute(0, 3, 1, 2)
