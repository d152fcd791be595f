"""The pre-norm Transformer block that PaSST, ATST, AST and Whisper share.

transformers renames its modules between releases, so saved models use these names, which are timm's and hear21passt's.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.hardware import working_dtype
from pmam_plugin.kernels.attention import attend
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.switch import is_on
from pmam_plugin.models.backbones.base import Backbone, BackboneOutput


class LayerNorm(nn.LayerNorm):
    """Under a CPU's autocast it works in the precision of the layer after it, as a GPU's autocast would not let it."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens.to(working_dtype(tokens)) if tokens.is_cpu else tokens)


class Attention(nn.Module):
    """Multi-head self-attention, `[B,P,D]` to `[B,P,D]`."""

    def __init__(self, width: int, heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(tokens).unflatten(2, (3, self.heads, -1))
        if is_on("attention"):
            attended = attend(qkv)
        else:
            query, key, value = qkv.permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return self.proj(attended)


class Mlp(nn.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class Block(nn.Module):
    """`tokens[B,P,D]` to `[B,P,D]`."""

    def __init__(self, width: int, heads: int, mlp: int, eps: float, qkv_bias: bool = True) -> None:
        super().__init__()
        self.norm1 = LayerNorm(width, eps)
        self.attn = Attention(width, heads, qkv_bias)
        self.norm2 = LayerNorm(width, eps)
        self.mlp = Mlp(width, mlp)

    @compilable
    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens))
        return tokens + self.mlp(self.norm2(tokens))

    def take_weights(self, norms: Sequence[nn.LayerNorm], linears: Sequence[nn.Linear]) -> None:
        """`linears` are the query, key, value and output projections, then the two of the MLP."""
        weights = [layer.weight.data for layer in linears[:3]]
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias.data for layer in linears[:3]]
        self.attn.qkv.load_state_dict({"weight": torch.cat(weights), "bias": torch.cat(biases)})
        own = (self.norm1, self.norm2, self.attn.proj, self.mlp.fc1, self.mlp.fc2)
        for target, source in zip(own, (*norms, *linears[3:]), strict=True):
            target.load_state_dict(source.state_dict())


class BlockStack(Backbone):
    """A backbone that turns the mel into tokens and runs them through such blocks."""

    frame_block: int  # the frames are this many blocks' output
    blocks: nn.ModuleList

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def forward(self, mel: Tensor) -> Tensor:
        return self.arrange(self.run_blocks(self.tokens(mel), 0, self.frame_block), mel)

    def tokens(self, mel: Tensor) -> Tensor:
        """`mel[B,M,bands]` to the first block's input `[B,P,D]`."""
        raise NotImplementedError

    def run_blocks(self, tokens: Tensor, start: int, stop: int | None) -> Tensor:
        """Put tokens through the blocks from `start` up to `stop`."""
        for block in self.layer_groups()[start:stop]:
            tokens = block(tokens)
        return tokens

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        """Tokens in the layout that `forward` returns."""
        return tokens

    def frames_and_tagging_input(self, mel: Tensor) -> BackboneOutput:
        return self.resume(self.tokens(mel), 0, mel)

    def frozen_blocks(self, adapted: int) -> int:
        """How many blocks' output can be stored while the last `adapted` ones learn."""
        return min(max(len(self.layer_groups()) - adapted, 0), self.frame_block)

    def resume(self, tokens: Tensor, block: int, mel: Tensor) -> BackboneOutput:
        """`frames_and_tagging_input`, from tokens that have been through the first `block` blocks."""
        frames = self.arrange(self.run_blocks(tokens, block, self.frame_block), mel)
        return BackboneOutput(frames, frames)
