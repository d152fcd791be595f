"""The pre-norm Transformer block that PaSST, AST and Whisper share.

transformers renames its modules between releases, so saved models use these names, which are timm's and hear21passt's.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.models.attention import attend, split_heads


class Block(nn.Module):
    def __init__(self, width: int, mlp: int, eps: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, mlp), "fc2": nn.Linear(mlp, width)})

    def take_weights(self, norms: Sequence[nn.LayerNorm], linears: Sequence[nn.Linear]) -> None:
        """`linears` are the query, key, value and output projections, then the two of the MLP."""
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in linears[:3]]
        fused = {"weight": torch.cat([layer.weight for layer in linears[:3]]), "bias": torch.cat(biases)}
        self.attn["qkv"].load_state_dict(fused)
        own = (self.norm1, self.norm2, self.attn["proj"], self.mlp["fc1"], self.mlp["fc2"])
        for target, source in zip(own, (*norms, *linears[3:]), strict=True):
            target.load_state_dict(source.state_dict())


def run_blocks(blocks: Iterable[Any], tokens: Tensor, heads: int) -> Tensor:
    for block in blocks:
        qkv = split_heads(block.attn.qkv(block.norm1(tokens)), 3 * heads).chunk(3, 1)
        tokens = tokens + block.attn.proj(attend(*qkv))
        tokens = tokens + block.mlp.fc2(F.gelu(block.mlp.fc1(block.norm2(tokens))))
    return tokens
