"""Taking position out of a backbone's features."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


class PositionNorm(nn.Module):
    """Subtracts the corpus mean at each position, then standardises.

    Otherwise absolute position embeddings make the prototypes cluster time instead of sound.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape[-1]))

    def fit(self, batches: Iterable[Tensor], add_up: Callable[[Tensor], Tensor] = lambda sums: sums) -> None:
        """`add_up` sums a tensor over the processes that share the work."""
        sums = self.mean.new_zeros(3, *self.mean.shape, dtype=torch.float64)
        for batch in batches:
            sums[0] += len(batch)
            sums[1] += batch.double().sum(0)
            sums[2] += batch.double().square().sum(0)
        count, total, squares = add_up(sums)
        self.mean.copy_(total / count)
        variance = (squares / count - (total / count).square()).flatten(0, -2).mean(0)
        self.scale.copy_(variance.clamp_min(1e-6).rsqrt())

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale
