"""The context network: a Transformer with Transformer-XL's relative positions (Dai et al., 2019)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.config.model import ContextSettings
from pmam_plugin.errors import InputError
from pmam_plugin.hardware import working_dtype
from pmam_plugin.kernels.attention import Relative, attend, relative_shift, uses_triton
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.switch import is_on
from pmam_plugin.registry import Registry


def distance_encoding(frames: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids `[2T,width]` of the distance from key to query, from T-1 down to -T. All sines come first."""
    distances = torch.arange(frames - 1, -frames - 1, -1, device=device)
    angles = distances[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


class RelativeAttention(nn.Module):
    """Self-attention in which a score has one term for the key's content and one for its distance."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads or width % 2:
            raise InputError(f"The context network's width ({width}) must be even and a multiple of its {heads} heads.")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, 1, width // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, 1, width // heads))
        self.output = nn.Linear(width, width)

    def forward(self, frames: Tensor, distances: Tensor, valid: Tensor | None) -> Tensor:
        """`frames[B,T,D]` to `[B,T,D]`. Keys that are not `valid[B,T]` get no attention."""
        positions = self.position(distances).unflatten(1, (self.heads, -1)).transpose(0, 1)  # [H,2T,d]
        qkv = self.qkv(frames).unflatten(2, (3, self.heads, -1))
        if is_on("attention"):
            return self.output(attend(qkv, Relative(self.content_bias, self.position_bias, positions), valid))

        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [B,H,T,d]
        by_content = (query + self.content_bias) @ key.mT
        by_distance = relative_shift((query + self.position_bias) @ positions.mT, frames.shape[1])
        scores = (by_content + by_distance) / math.sqrt(query.shape[-1])
        if valid is not None:
            scores = scores.masked_fill(~valid[:, None, None], -math.inf)
        return self.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class XlBlock(nn.Module):
    """A pre-norm Transformer block."""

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


class ReleasedBlock(XlBlock):
    """The PMAM authors' block, whose first norm is inside the residual path. It has their initial values."""

    def __init__(self, width: int, settings: ContextSettings) -> None:
        super().__init__(width, settings)
        attention = self.attention
        for matrix in (attention.qkv.weight, attention.content_bias[:, 0], attention.position_bias[:, 0]):
            nn.init.xavier_uniform_(matrix)
        nn.init.zeros_(attention.qkv.bias)
        nn.init.zeros_(attention.output.bias)

    @compilable
    def forward(self, frames: Tensor, distances: Tensor, valid: Tensor | None) -> Tensor:
        frames = self.norm(frames)
        frames = frames + self.attention(frames, distances, valid)
        return frames + self.mlp(frames)


class TransformerXl(nn.Module):
    """An optional convolution, the blocks, and a norm."""

    block_class = XlBlock

    def __init__(self, width: int, settings: ContextSettings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.convolution = None
        if settings.convolution_frames and width % settings.heads == 0:  # other widths are refused by the blocks
            self.convolution = nn.Conv1d(
                width, width, settings.convolution_frames, padding="same", groups=settings.heads
            )
        self.blocks = nn.ModuleList(self.block_class(width, settings) for _ in range(settings.blocks))
        self.norm: nn.Module = nn.LayerNorm(width)

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        """`frames[B,T,D]` to `[B,T,D]`. No frame attends to one that is not `valid[B,T]`."""
        distances = distance_encoding(frames.shape[1], frames.shape[2], frames.device)
        if self.convolution is not None:
            frames = frames + F.gelu(self.convolution((frames * valid[..., None]).mT)).mT
        uses_triton(frames.device, working_dtype(frames), self.heads, frames.shape[2] // self.heads)  # for its trial
        for block in self.blocks:
            frames = block(frames, distances, valid)
        return self.norm(frames)


class ReleasedXl(TransformerXl):
    """The PMAM authors' network. It scales its input, and has no norm after the last block."""

    block_class = ReleasedBlock

    def __init__(self, width: int, settings: ContextSettings) -> None:
        super().__init__(width, settings)
        self.norm = nn.Identity()

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        return super().forward(frames * math.sqrt(frames.shape[2]), valid)


CONTEXT_NETWORKS: Registry[Callable[[int, ContextSettings], nn.Module]] = Registry(
    "context_networks", transformer_xl=TransformerXl, released_xl=ReleasedXl
)
