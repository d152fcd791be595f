"""The pre-norm Transformer block that PaSST, AST and Whisper share.

transformers renames its modules between releases, so saved models use these names, which are timm's and hear21passt's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pmam_plugin.hardware import working_type
from pmam_plugin.kernels.attention import attend
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.linear import linear
from pmam_plugin.models.backbones.base import Backbone


class Block(nn.Module):
    def __init__(self, width: int, mlp: int, eps: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, mlp), "fc2": nn.Linear(mlp, width)})

    def take_weights(self, norms: Sequence[nn.LayerNorm], linears: Sequence[nn.Linear]) -> None:
        """`linears` are the query, key, value and output projections, then the two of the MLP."""
        biases: list[Tensor] = [
            torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in linears[:3]
        ]
        fused = {"weight": torch.cat([layer.weight.data for layer in linears[:3]]), "bias": torch.cat(biases)}
        self.attn["qkv"].load_state_dict(fused)
        own = (self.norm1, self.norm2, self.attn["proj"], self.mlp["fc1"], self.mlp["fc2"])
        for target, source in zip(own, (*norms, *linears[3:]), strict=True):
            target.load_state_dict(source.state_dict())


class BlockStack(Backbone):
    """A backbone that turns the mel into tokens and runs them through such blocks."""

    heads: int
    frame_block: int  # the frames are this many blocks' output

    def tokens(self, mel: Tensor) -> Tensor:
        raise NotImplementedError

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        """Tokens in the layout that `forward` returns."""
        return tokens

    def forward(self, mel: Tensor) -> Tensor:
        return self.arrange(self.run(self.tokens(mel), 0, self.frame_block), mel)

    def frames_and_tagging_input(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        return self.resume(self.tokens(mel), 0, mel)

    def frozen_blocks(self, adapted: int) -> int:
        """How many blocks' output can be stored while the last `adapted` ones learn."""
        return min(max(len(self.layer_groups()) - adapted, 0), self.frame_block)

    def resume(self, tokens: Tensor, block: int, mel: Tensor) -> tuple[Tensor, Tensor]:
        """`frames_and_tagging_input`, from tokens that have been through the first `block` blocks."""
        frames = self.arrange(self.run(tokens, block, self.frame_block), mel)
        return frames, frames

    def run(self, tokens: Tensor, start: int, stop: int | None) -> Tensor:
        for block in self.layer_groups()[start:stop]:
            tokens = _through(block, tokens, self.heads)
        return tokens


def _normed(norm: nn.Module, tokens: Tensor) -> Tensor:
    return norm(working_type(tokens) if tokens.is_cpu else tokens)  # a GPU's autocast would cast them back


@compilable
def _through(block: Any, tokens: Tensor, heads: int) -> Tensor:
    qkv = linear(block.attn.qkv, _normed(block.norm1, tokens))
    tokens = tokens + linear(block.attn.proj, attend(qkv, heads))
    hidden = linear(block.mlp.fc1, _normed(block.norm2, tokens))
    return tokens + linear(block.mlp.fc2, hidden, gelu_first=True)
