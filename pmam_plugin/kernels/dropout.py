"""Dropout that is quick on the CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from pmam_plugin.kernels.switch import is_on


class Dropout(nn.Dropout):
    """torch draws a CPU mask number by number, which takes longer than the convolution before it."""

    def forward(self, values: Tensor) -> Tensor:
        if not (is_on("dropout") and self.training and values.is_cpu and 0 < self.p < 1):
            return super().forward(values)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
        kept = bits.view(np.uint16)[: values.numel()] >= round(self.p * 2**16)
        # The mask takes the layout of the values, as multiplying across layouts is slow.
        mask = torch.empty_like(values)
        mask.as_strided((values.numel(),), (1,)).copy_(torch.from_numpy(kept.view(np.uint8)))
        return values * mask.mul_(1 / (1 - self.p))
