"""Depthwise convolutions that train quickly on a CPU with bf16."""

import torch
from torch import Tensor, nn

from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.switch import is_on


class DepthwiseConv(nn.Conv2d):
    """oneDNN's bf16 gradients of 5x5 and strided depthwise kernels take up to 30 times as long as its fp32 ones."""

    def forward(self, maps: Tensor) -> Tensor:
        if not (maps.is_cpu and torch.is_grad_enabled() and is_on("depthwise")):
            return super().forward(maps)
        with full_precision(maps):
            return super().forward(maps.float()).to(maps.dtype)
