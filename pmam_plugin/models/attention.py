"""Scaled dot-product attention, by the fastest route that the hardware has."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Heads `[B,H,T,d]` in, `[B,T,H*d]` out. `bias` is added to the scaled scores."""
    if value.is_cpu and value.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
        # Without AMX the fused CPU kernel runs at fp32 speed, under half that of plain bf16 products.
        # One clip at a time, its scores stay in the cache.
        scale = query.shape[-1] ** -0.5
        biases = [None] * len(query) if bias is None else bias
        clips = [
            ((q * scale) @ k.mT if b is None else torch.baddbmm(b, q, k.mT, alpha=scale)).softmax(-1) @ v
            for q, k, v, b in zip(query.to(value.dtype), key, value, biases, strict=True)
        ]
        return torch.stack([clip.transpose(0, 1) for clip in clips]).flatten(2)
    mask = None if bias is None else bias.contiguous()
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def split_heads(packed: Tensor, heads: int) -> Tensor:
    """`[B,T,H*d]` to `[B,H,T,d]`."""
    return packed.unflatten(-1, (heads, -1)).transpose(1, 2)
