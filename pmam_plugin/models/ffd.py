"""The dynamic filter of full-frequency dynamic convolution (Yue et al., arXiv 2401.04976)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TAPS = 9
TEMPERATURE = 31


def _standardised(kernels: Tensor) -> Tensor:
    """Zero mean and unit spread over the taps, which are the last axis."""
    return F.layer_norm(kernels.float(), (TAPS,), eps=1e-10)


def filter_by_band(maps: Tensor, kernels: Tensor) -> Tensor:
    """Depthwise 3x3 filtering of `maps[B,T,F,C]` by `kernels[B,F,C,9]`, which hold for every frame."""
    frames, bands = maps.shape[1:3]
    padded, taps = F.pad(maps, (0, 0, 1, 1, 1, 1)), kernels.permute(3, 0, 1, 2).contiguous()[:, :, None]
    filtered = torch.zeros_like(maps)
    for tap, weights in enumerate(taps):
        time, band = divmod(tap, 3)
        filtered.addcmul_(padded[:, time : time + frames, band : band + bands], weights)
    return filtered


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
        kernels = by_band[:, :, None] * by_channel[:, None]
        return filter_by_band(maps, kernels.to(maps.dtype)).permute(0, 3, 1, 2)
