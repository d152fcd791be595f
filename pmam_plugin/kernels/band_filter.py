"""The dynamic filter's nine taps, with a backward pass that makes no copies."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = (0, 0, 1, 1, 1, 1)  # of `[B,T,F,C]`, in time and frequency


class BandFilter(torch.autograd.Function):
    """Depthwise 3x3 filtering of `maps[B,T,F,C]` by `kernels[9,B,1,F,C]`, which hold for every frame.

    Autograd would pad a gradient as large as the maps for each tap.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernels)
        filtered = torch.zeros_like(maps)
        for neighbours, kernel in zip(neighbourhood(F.pad(maps, PADDING)), kernels, strict=True):
            filtered.addcmul_(neighbours, kernel)
        return filtered

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        maps, kernels = ctx.saved_tensors
        d_filtered = gradients[0].contiguous()
        padded = F.pad(maps, PADDING)
        d_kernels = [(neighbours * d_filtered).sum(1, keepdim=True) for neighbours in neighbourhood(padded)]
        d_neighbourhood = neighbourhood(torch.zeros_like(padded))
        for d_neighbours, kernel in zip(d_neighbourhood, kernels, strict=True):
            d_neighbours.addcmul_(d_filtered, kernel)
        return d_neighbourhood[len(kernels) // 2], torch.stack(d_kernels)


def neighbourhood(padded: Tensor) -> list[Tensor]:
    """Nine views of padded `[B,T,F,C]` maps, one for each tap of a 3x3 filter."""
    frames = padded.shape[1] - 2
    bands = padded.shape[2] - 2
    return [padded[:, time : time + frames, band : band + bands] for time in range(3) for band in range(3)]
