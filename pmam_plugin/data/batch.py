"""What one training step sees."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """B clips of N samples and T frames, with C classes and K prototypes. A row's position means nothing."""

    audio: Tensor  # [B,N]
    valid: Tensor  # [B,T], false on padding
    strong: Tensor  # [B,T,C]
    weak: Tensor  # [B,C]
    class_mask: Tensor  # [B,C], the classes that the clip's dataset annotates
    has_strong: Tensor  # [B]
    has_weak: Tensor  # [B], true for strongly labelled clips too
    pseudo: Tensor | None = None  # [B,T,K]

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(None if field is None else field.to(device, non_blocking=True) for field in self)
