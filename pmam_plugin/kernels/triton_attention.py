"""Relative attention as two Triton kernels, in the manner of FlashAttention: no score is ever written to memory.

A program takes one tile of queries of one head, and walks along the keys a tile at a time. A tile of queries is
2 * TILE - 1 distances from a tile of keys, but each query only TILE of them. So the products with two neighbouring
tiles of positions fold into one tile, and rotating each of its rows lines them up with the keys.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 64
HIDDEN = tl.constexpr(-1e30)  # finite, as a whole tile of keys may be padding
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _rows(start: int, stride: int, length: int, SIZE: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """Offsets of a tile of rows, and which of those exist."""
    rows = (start + tl.arange(0, TILE))[:, None]
    return rows * stride + tl.arange(0, SIZE)[None, :], (rows >= 0) & (rows < length)


@triton.jit
def _load(matrix: tl.tensor, start: int, stride: int, length: int, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    offsets, exist = _rows(start, stride, length, SIZE, TILE)
    return tl.load(matrix + offsets, exist, 0.0)


@triton.jit
def _add(matrix: tl.tensor, start: int, stride: int, length: int, tile: tl.tensor) -> None:
    offsets, exist = _rows(start, stride, length, tile.shape[1], tile.shape[0])
    tl.atomic_add(matrix + offsets, tile, exist, sem="relaxed")


@triton.jit
def _by_distance(position_query: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.dot(position_query, tl.trans(position)).to(position.dtype)


@triton.jit
def _fold(earlier: tl.tensor, later: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, TILE)[:, None] + tl.arange(0, TILE)[None, :] >= TILE - 1, earlier, later)


@triton.jit
def _rotate(tile: tl.tensor, direction: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """From columns by distance to columns by key (-1), or back (1)."""
    turns = direction * (tl.arange(0, TILE)[:, None] + 1)
    return tl.gather(tile, (tl.arange(0, TILE)[None, :] + turns) & (TILE - 1), 1)


@triton.jit
def _scores(
    query: tl.tensor, key: tl.tensor, earlier: tl.tensor, later: tl.tensor, valid: tl.tensor, start: int, length: int
) -> tl.tensor:
    """In bits, for exp2."""
    TILE: tl.constexpr = key.shape[0]
    scores = tl.dot(query, tl.trans(key)) + _rotate(_fold(earlier, later, TILE), -1, TILE)
    keys = start + tl.arange(0, TILE)
    return tl.where(tl.load(valid + keys, keys < length, 0)[None, :] != 0, scores * LOG2_E, HIDDEN)


@triton.jit
def _forward(
    parts: tl.tensor, positions: tl.tensor, valid: tl.tensor, attended: tl.tensor, log_sums: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    first, head, clip = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    WIDTH: tl.constexpr = HEADS * SIZE
    parts += clip * length * 4 * WIDTH + head * SIZE
    positions += head * 2 * length * SIZE
    query = _load(parts, first, 4 * WIDTH, length, SIZE, TILE)
    position_query = _load(parts + WIDTH, first, 4 * WIDTH, length, SIZE, TILE)
    highest, sums = tl.full([TILE], HIDDEN, tl.float32), tl.zeros([TILE], tl.float32)
    total = tl.zeros([TILE, SIZE], tl.float32)
    earlier = _by_distance(position_query, _load(positions, length - first - TILE, SIZE, 2 * length, SIZE, TILE))
    for start in range(0, length, TILE):
        key = _load(parts + 2 * WIDTH, start, 4 * WIDTH, length, SIZE, TILE)
        value = _load(parts + 3 * WIDTH, start, 4 * WIDTH, length, SIZE, TILE)
        later = _by_distance(position_query, _load(positions, length - first + start, SIZE, 2 * length, SIZE, TILE))
        scores = _scores(query, key, earlier, later, valid + clip * length, start, length)
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        total = tl.dot(weights.to(value.dtype), value, total * shrink[:, None])
        highest, sums, earlier = raised, sums * shrink + tl.sum(weights, 1), later
    offsets, exist = _rows(first, WIDTH, length, SIZE, TILE)
    tl.store(attended + clip * length * WIDTH + head * SIZE + offsets, total / sums[:, None], exist)
    rows = first + tl.arange(0, TILE)
    tl.store(log_sums + (clip * HEADS + head) * length + rows, highest + tl.log2(sums), rows < length)


@triton.jit
def _backward(
    parts: tl.tensor, positions: tl.tensor, valid: tl.tensor, attended: tl.tensor, log_sums: tl.tensor,
    d_attended: tl.tensor, d_parts: tl.tensor, d_positions: tl.tensor, length: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    first, head, clip = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    WIDTH: tl.constexpr = HEADS * SIZE
    parts += clip * length * 4 * WIDTH + head * SIZE
    d_parts += clip * length * 4 * WIDTH + head * SIZE
    positions += head * 2 * length * SIZE
    d_positions += head * 2 * length * SIZE
    query = _load(parts, first, 4 * WIDTH, length, SIZE, TILE)
    position_query = _load(parts + WIDTH, first, 4 * WIDTH, length, SIZE, TILE)
    own = clip * length * WIDTH + head * SIZE
    d_total = _load(d_attended + own, first, WIDTH, length, SIZE, TILE)
    through_sums = tl.sum(d_total.to(tl.float32) * _load(attended + own, first, WIDTH, length, SIZE, TILE), 1)
    rows = first + tl.arange(0, TILE)
    log_sum = tl.load(log_sums + (clip * HEADS + head) * length + rows, rows < length, 0.0)
    d_query, d_position_query = tl.zeros([TILE, SIZE], tl.float32), tl.zeros([TILE, SIZE], tl.float32)
    position = _load(positions, length - first - TILE, SIZE, 2 * length, SIZE, TILE)
    earlier, d_previous = _by_distance(position_query, position), tl.zeros([TILE, TILE], query.dtype)
    for start in range(0, length + TILE, TILE):  # a last turn, without keys, finishes the last tile of positions
        key = _load(parts + 2 * WIDTH, start, 4 * WIDTH, length, SIZE, TILE)
        value = _load(parts + 3 * WIDTH, start, 4 * WIDTH, length, SIZE, TILE)
        next_position = _load(positions, length - first + start, SIZE, 2 * length, SIZE, TILE)
        later = _by_distance(position_query, next_position)
        weights = tl.exp2(_scores(query, key, earlier, later, valid + clip * length, start, length) - log_sum[:, None])
        d_scores = (weights * (tl.dot(d_total, tl.trans(value)) - through_sums[:, None])).to(key.dtype)
        _add(d_parts + 2 * WIDTH, start, 4 * WIDTH, length, tl.dot(tl.trans(d_scores), query))
        _add(d_parts + 3 * WIDTH, start, 4 * WIDTH, length, tl.dot(tl.trans(weights.to(key.dtype)), d_total))
        d_query = tl.dot(d_scores, key, d_query)
        d_rotated = _rotate(d_scores, 1, TILE)
        d_earlier = _fold(d_rotated, d_previous, TILE)
        d_position_query = tl.dot(d_earlier, position, d_position_query)
        _add(d_positions, length - first + start - TILE, SIZE, 2 * length, tl.dot(tl.trans(d_earlier), position_query))
        position, earlier, d_previous = next_position, later, d_rotated
    _add(d_parts, first, 4 * WIDTH, length, d_query)
    _add(d_parts + WIDTH, first, 4 * WIDTH, length, d_position_query)


def _launch(kernel: Any, stages: int, parts: Tensor, *others: Tensor) -> None:
    clips, length, _, heads, size = parts.shape
    with torch.cuda.device_of(parts):
        kernel[triton.cdiv(length, TILE), heads, clips](parts, *others, length, heads, size, TILE, num_stages=stages)


def _empty_outputs(parts: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    clips, length, _count, heads, size = parts.shape
    return parts.new_empty(clips, length, heads, size), parts.new_empty(clips, heads, length, dtype=torch.float32)


def _zero_gradients(parts: Tensor, positions: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(parts, dtype=torch.float32), torch.zeros_like(positions, dtype=torch.float32)


@torch.library.custom_op("pmam::tiled_attention", mutates_args=())
def tiled_attention(parts: Tensor, positions: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """`parts[B,T,4,H,d]` are the scaled queries for content and for position, the keys and the values.

    All inputs are contiguous. Returns `[B,T,H,d]`, and the softmax's denominators for the backward pass.
    """
    outputs = _empty_outputs(parts)
    _launch(_forward, 3, parts, positions, valid, *outputs)
    return outputs


@torch.library.custom_op("pmam::tiled_attention_backward", mutates_args=())
def _gradients(
    parts: Tensor, positions: Tensor, valid: Tensor, attended: Tensor, log_sums: Tensor, d_attended: Tensor
) -> tuple[Tensor, Tensor]:
    gradients = _zero_gradients(parts, positions)
    _launch(_backward, 2, parts, positions, valid, attended, log_sums, d_attended.contiguous(), *gradients)
    return gradients


tiled_attention.register_fake(_empty_outputs)
_gradients.register_fake(_zero_gradients)
tiled_attention.register_autograd(
    lambda ctx, d_attended, _: (*_gradients(*ctx.saved_tensors, d_attended), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)
