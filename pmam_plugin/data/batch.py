"""What one training step sees."""

from collections.abc import Callable, Sequence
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
    embeddings: Tensor | None = None  # [B,S,D], a backbone's stored output
    tokens: Tensor | None = None  # [B,P,D], the stored output of its frozen blocks
    judged: Tensor | None = None  # [B,T,C], 1 where `strong` is known and 0 where not; None if it is known everywhere

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        return cls._make(None if fields[0] is None else torch.cat(fields) for fields in zip(*batches, strict=True))

    def map_sequences(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply one change to everything but the audio and `valid` that runs along time."""
        fields = {name: getattr(self, name) for name in ("strong", "pseudo", "embeddings", "judged")}
        return self._replace(**{name: change(field) for name, field in fields.items() if field is not None})

    def rows(self, rows: slice) -> "Batch":
        return Batch._make(None if field is None else field[rows] for field in self)

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(None if field is None else field.to(device, non_blocking=True) for field in self)
