"""The dynamic filter of full-frequency dynamic convolution (Yue et al., arXiv 2401.04976)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TAPS = 9
TEMPERATURE = 31
PADDING = (0, 0, 1, 1, 1, 1)  # of `[B,T,F,C]`, in time and frequency


def _standardised(kernels: Tensor) -> Tensor:
    """Zero mean and unit spread over the taps, which are the last axis."""
    return F.layer_norm(kernels.float(), (TAPS,), eps=1e-10)


class _BandFilter(torch.autograd.Function):
    """Depthwise 3x3 filtering of `maps[B,T,F,C]` by `kernels[9,B,1,F,C]`, which hold for every frame.

    Autograd would pad a gradient as large as the maps for each tap.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernels)
        filtered = torch.zeros_like(maps)
        for neighbours, kernel in zip(_neighbourhood(F.pad(maps, PADDING)), kernels, strict=True):
            filtered.addcmul_(neighbours, kernel)
        return filtered

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (maps, kernels), d_filtered = ctx.saved_tensors, gradients[0].contiguous()
        padded = F.pad(maps, PADDING)
        d_kernels = [(neighbours * d_filtered).sum(1, keepdim=True) for neighbours in _neighbourhood(padded)]
        d_neighbourhood = _neighbourhood(torch.zeros_like(padded))
        for d_neighbours, kernel in zip(d_neighbourhood, kernels, strict=True):
            d_neighbours.addcmul_(d_filtered, kernel)
        return d_neighbourhood[TAPS // 2], torch.stack(d_kernels)


def _neighbourhood(padded: Tensor) -> list[Tensor]:
    frames, bands = padded.shape[1] - 2, padded.shape[2] - 2
    return [padded[:, time : time + frames, band : band + bands] for time in range(3) for band in range(3)]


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
        return _BandFilter.apply(maps, kernels.contiguous()).permute(0, 3, 1, 2)
