"""The context network: a Transformer with Transformer-XL's relative positions (Dai et al., 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pmam_plugin.config.model import ContextSettings
from pmam_plugin.models.attention import attend, split_heads
from pmam_plugin.registry import Registry

QUERY_CHUNK = 256  # position scores for all queries at once would take T x 2T for each head


def distance_encoding(frames: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids `[2T,width]` of the distance from key to query, from T-1 down to -T."""
    distances = torch.arange(frames - 1, -frames - 1, -1, device=device)
    angles = distances[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _by_key(by_distance: Tensor, keys: int) -> Tensor:
    """View `[...,Q,keys+Q]` as `[...,Q,keys]`, where each row starts one column before the row above."""
    queries, columns = by_distance.shape[-2:]
    skewed = by_distance.flatten(-2).narrow(-1, queries - 1, queries * (columns - 1))
    return skewed.unflatten(-1, (queries, columns - 1))[..., :keys]


class RelativeAttention(nn.Module):
    """score(i, j) = ((q_i + u) . k_j + (q_i + v) . W r_(i-j)) / sqrt(d)"""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, 1, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, 1, width // heads))
        self.output = nn.Linear(width, width)

    def forward(self, frames: Tensor, distances: Tensor, valid: Tensor | None) -> Tensor:
        length = frames.shape[1]
        query, key, value = split_heads(self.qkv(frames), 3 * self.heads).chunk(3, 1)
        positions = self.position(distances).unflatten(-1, (self.heads, -1)).permute(1, 2, 0)  # [H,d,2T]
        positions = positions * query.shape[-1] ** -0.5
        attended = []
        for start in range(0, length, QUERY_CHUNK):
            stop = min(start + QUERY_CHUNK, length)
            chunk = query[:, :, start:stop]
            bias = _by_key((chunk + self.position_bias) @ positions[..., length - stop : 2 * length - start], length)
            if valid is not None:
                bias = bias.masked_fill(~valid[:, None, None], float("-inf"))
            attended.append(attend(chunk + self.content_bias, key, value, bias))
        return self.output(torch.cat(attended, 1))


class Block(nn.Module):
    def __init__(self, width: int, settings: ContextSettings) -> None:
        super().__init__()
        hidden = round(width * settings.mlp_ratio)
        self.norm = nn.LayerNorm(width)
        self.attention = RelativeAttention(width, settings.heads)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, frames: Tensor, distances: Tensor, valid: Tensor | None) -> Tensor:
        frames = frames + self.attention(self.norm(frames), distances, valid)
        return frames + self.mlp(frames)


class TransformerXl(nn.Module):
    """`frames[B,T,D]` to `[B,T,D]`. No frame attends to padding."""

    def __init__(self, width: int, settings: ContextSettings) -> None:
        super().__init__()
        self.convolution = (
            nn.Conv1d(width, width, settings.convolution_frames, padding="same", groups=settings.heads)
            if settings.convolution_frames
            else None
        )
        self.blocks = nn.ModuleList(Block(width, settings) for _ in range(settings.blocks))
        self.norm = nn.LayerNorm(width)

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        distances = distance_encoding(frames.shape[1], frames.shape[2], frames.device)
        keys = None if valid.all() else valid
        if self.convolution is not None:
            frames = frames + nn.functional.gelu(self.convolution((frames * valid[..., None]).mT)).mT
        for block in self.blocks:
            frames = block(frames, distances, keys)
        return self.norm(frames)


CONTEXT_NETWORKS: Registry[Callable[[int, ContextSettings], nn.Module]] = Registry(
    "context_networks", transformer_xl=TransformerXl
)
