"""Ways to change the length of an axis."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.kernels.compiling import compilable


def resample_time(frames: Tensor, length: int) -> Tensor:
    """`[B,S,D]` to `[B,length,D]`: linear interpolation upwards, averaging downwards."""
    steps = frames.shape[1]
    if steps == length:
        return frames
    if steps % length == 0:
        return frames.unflatten(1, (length, -1)).mean(2)
    if steps > length:
        return F.adaptive_avg_pool1d(frames.mT, length).mT
    # As a matrix product, since interpolating many channels is slow on a GPU, and its gradient slower still.
    weights = F.interpolate(torch.eye(steps, dtype=frames.dtype, device=frames.device)[None], length, mode="linear")
    return weights.mT @ frames


def fit_length(sequence: Tensor, length: int) -> Tensor:
    """Cut `[B,S,D]` short, or repeat its last step."""
    if sequence.shape[1] >= length:
        return sequence[:, :length]
    return torch.cat([sequence, sequence[:, -1:].expand(-1, length - sequence.shape[1], -1)], 1)


def weighted_mean(scores: Tensor, weights: Tensor, valid: Tensor) -> Tensor:
    """Clip scores `[B,C]` from `scores[B,T,C]`."""
    weights = weights * valid[..., None]
    return (scores * weights).sum(1) / weights.sum(1).clamp_min(1e-12)


def linear_softmax(scores: Tensor, valid: Tensor) -> Tensor:
    """Each frame is weighted by its own score."""
    return weighted_mean(scores, scores, valid)


class MeanPooling(nn.Module):
    """`[...,P,D]` to `[...,D]`."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(-2)


class AttentionPooling(nn.Module):
    """Multi-head attention from one learned query: `[...,P,D]` to `[...,D]`.

    With a single query, the key and value projections commute with the sum over P. Applying them outside the
    sum gives the same result for a fraction of the work.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise InputError(
                f"model.pooling_heads and model.tagging_heads must divide the backbone's width ({width}), "
                f"and {heads} does not."
            )
        self.query = nn.Parameter(torch.randn(heads, width // heads) * 0.02)
        self.key = nn.Linear(width, width, bias=False)  # a bias would cancel in the softmax
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    @compilable
    def forward(self, tokens: Tensor, valid: Tensor | None = None) -> Tensor:
        heads, size = self.query.shape
        probes = torch.einsum("he,hed->dh", self.query * size**-0.5, self.key.weight.view(heads, size, -1))
        scores = tokens @ probes  # [...,P,H]
        if valid is not None:
            scores = scores.masked_fill(~valid[..., None], float("-inf"))
        pooled = scores.softmax(-2).mT @ tokens  # [...,H,D]
        values = torch.einsum("...hd,hed->...he", pooled, self.value.weight.view(heads, size, -1))
        return self.output(values.flatten(-2) + self.value.bias)
