"""The context network: a Transformer with Transformer-XL's relative positions (Dai et al., 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pmam_plugin.config.model import ContextSettings
from pmam_plugin.kernels.attention import Relative, attend
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.registry import Registry


def distance_encoding(frames: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids `[2T,width]` of the distance from key to query, from T-1 down to -T."""
    distances = torch.arange(frames - 1, -frames - 1, -1, device=device)
    angles = distances[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


class RelativeAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, 1, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, 1, width // heads))
        self.output = nn.Linear(width, width)

    def forward(self, frames: Tensor, distances: Tensor, valid: Tensor | None) -> Tensor:
        positions = self.position(distances).unflatten(1, (self.heads, -1)).transpose(0, 1)
        relative = Relative(self.content_bias, self.position_bias, positions)
        return self.output(attend(self.qkv(frames), self.heads, relative, valid))


class Block(nn.Module):
    def __init__(self, width: int, settings: ContextSettings) -> None:
        super().__init__()
        hidden = round(width * settings.mlp_ratio)
        self.norm = nn.LayerNorm(width)
        self.attention = RelativeAttention(width, settings.heads)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    @compilable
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
        keys = None if valid.is_cpu and valid.all() else valid  # asking a GPU would mean waiting for it
        if self.convolution is not None:
            frames = frames + nn.functional.gelu(self.convolution((frames * valid[..., None]).mT)).mT
        for block in self.blocks:
            frames = block(frames, distances, keys)
        return self.norm(frames)


CONTEXT_NETWORKS: Registry[Callable[[int, ContextSettings], nn.Module]] = Registry(
    "context_networks", transformer_xl=TransformerXl
)
