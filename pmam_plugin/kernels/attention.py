"""Self-attention, with or without Transformer-XL's relative positions, by the fastest route that the hardware has."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmam_plugin.hardware import is_out_of_memory, runs_triton
from pmam_plugin.kernels.switch import agree, give_up, is_on

QUERY_CHUNK = 256  # position scores for all queries at once would take T x 2T for each head
CACHED_SCORES = 3_100_000  # as many as stay in a CPU's cache
TRIAL_LENGTH = 200  # some tiles and a part of one


class Relative(NamedTuple):
    """score(i, j) = ((q_i + content_bias) . k_j + (q_i + position_bias) . positions_(i-j)) / sqrt(d)"""

    content_bias: Tensor  # [H,1,d]
    position_bias: Tensor  # [H,1,d]
    positions: Tensor  # [H,2T,d], for distances from T-1 down to -T


def attend(qkv: Tensor, relative: Relative | None = None, valid: Tensor | None = None) -> Tensor:
    """`qkv[B,T,3,H,d]` to `[B,T,H*d]`. With `relative`, keys that are not `valid[B,T]` get no attention."""
    if valid is not None and valid.is_cpu and valid.all():  # asking a GPU would mean waiting for it
        valid = None
    relative = relative and Relative(*(part.to(qkv.dtype) for part in relative))
    # Without AMX the fused CPU kernel runs at fp32 speed. With a bias to learn, it keeps all scores in memory.
    if qkv.is_cpu and (relative or (qkv.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported())):
        return _Piecewise.apply(qkv, valid, *(relative or ())).flatten(2)
    if relative and uses_triton(qkv.device, qkv.dtype, *qkv.shape[3:]):
        return _tiled(qkv, relative, valid).flatten(2)
    return _fused(qkv, relative, valid).transpose(1, 2).flatten(2)


def uses_triton(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> bool:
    """Whether such heads take the Triton kernel, which is tried the first time. Ask before compiled code does."""
    if not (device.type == "cuda" and dtype.itemsize == 2 and size in (16, 32, 64) and is_on("triton")):
        return False
    return torch.compiler.is_compiling() or (runs_triton(device) and _passes_trial(device, dtype, heads, size))


@functools.cache
def _passes_trial(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> bool:
    try:
        if agree(*by_triton_and_torch(device, dtype, heads, size, TRIAL_LENGTH)):
            return True
        give_up("triton", "its attention differs from torch's")
    except Exception as error:  # Triton's errors have no common class
        if is_out_of_memory(error):
            raise
        give_up("triton", error)
    return False


@torch.inference_mode(False)
@torch.enable_grad()
def by_triton_and_torch(
    device: torch.device, dtype: torch.dtype, heads: int, size: int, length: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The attention of random inputs and all its gradients: by the kernel in `dtype`, and by torch in fp32."""
    generator = torch.Generator().manual_seed(0)  # a run's own random numbers stay as they are
    shapes = [(2, length, heads, size), (2, length, 3, heads, size), *[(heads, n, size) for n in (1, 1, 2 * length)]]
    probe, *inputs = (torch.randn(shape, generator=generator).to(dtype).float().to(device) for shape in shapes)
    qkv, *relative = (tensor.requires_grad_() for tensor in inputs)
    valid = torch.rand(2, length, generator=generator).to(device) > 0.3
    valid[1, : length // 2] = False  # whole tiles of padding
    valid[:, -1] = True
    with torch.autocast(device.type, enabled=False):
        tiled = _tiled(qkv.to(dtype), Relative(*(part.to(dtype) for part in relative)), valid).float()
        fused = _fused(qkv, Relative(*relative), valid).transpose(1, 2)
        ours, theirs = ([output, *torch.autograd.grad(output, inputs, probe)] for output in (tiled, fused))
    return ours, theirs


def _tiled(qkv: Tensor, relative: Relative, valid: Tensor | None) -> Tensor:
    from pmam_plugin.kernels.triton_attention import tiled_attention

    query, key, value = qkv.unbind(2)
    queries = [(query + bias[:, 0]) * query.shape[-1] ** -0.5 for bias in relative[:2]]
    valid = qkv.new_ones(qkv.shape[:2], dtype=torch.bool) if valid is None else valid
    parts = torch.stack([*queries, key, value], 2)
    return tiled_attention(parts, relative.positions.contiguous(), valid.contiguous())[0]


def _fused(qkv: Tensor, relative: Relative | None, valid: Tensor | None) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))  # so that the gradient is one copy
    if relative is None:
        return F.scaled_dot_product_attention(query, key, value)
    length = qkv.shape[1]
    attended = []
    for rows in _slices(length, QUERY_CHUNK):
        by_position = (query[:, :, rows] + relative.position_bias) * query.shape[-1] ** -0.5
        bias = relative_shift(by_position @ relative.positions[:, _distances(rows, length)].mT, length)
        if valid is not None:
            bias = bias.masked_fill(~valid[:, None, None], -math.inf)
        attended.append(
            F.scaled_dot_product_attention(query[:, :, rows] + relative.content_bias, key, value, bias.contiguous())
        )
    return torch.cat(attended, 2)


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _distances(rows: slice, length: int) -> slice:
    """The positions that those queries can be from a key."""
    return slice(length - rows.stop, 2 * length - rows.start)


def relative_shift(by_distance: Tensor, keys: int) -> Tensor:
    """From scores by distance `[...,Q,keys+Q]` to scores by key `[...,Q,keys]`, as a view.

    Each row starts one column before the row above.
    """
    queries, columns = by_distance.shape[-2:]
    skewed = by_distance.flatten(-2).narrow(-1, queries - 1, queries * (columns - 1))
    return skewed.unflatten(-1, (queries, columns - 1))[..., :keys]


class _Piece(NamedTuple):
    """Some queries of some heads of one clip. The queries have their biases, and are scaled for powers of two."""

    clip: int
    heads: slice
    rows: slice
    query: Tensor
    key: Tensor
    value: Tensor
    weights: Tensor  # not yet divided by their sums
    sums: Tensor
    position_query: Tensor | None
    positions: Tensor | None


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor]:
    """With their sums. Subtracting the maximum first doubles the time, and only extreme scores need it."""
    weights = scores.exp2()
    sums = weights.sum(2, keepdim=True)
    if not 1e-15 < sums.min() <= sums.max() < 1e15:
        weights = scores.sub_(scores.amax(2, keepdim=True)).exp2_()
        sums = weights.sum(2, keepdim=True)
    return weights, sums


def _pieces(qkv: Tensor, valid: Tensor | None, relative: Relative | None) -> Iterator[_Piece]:
    clips, length, _, heads, size = qkv.shape
    chunk = min(QUERY_CHUNK, length) if relative else length
    scale = size**-0.5 / math.log(2)
    for clip, group in itertools.product(range(clips), _slices(heads, max(CACHED_SCORES // (chunk * length), 1))):
        queries, key, value = qkv[clip, :, :, group].permute(1, 2, 0, 3).contiguous()
        for rows in _slices(length, chunk):
            position_query = positions = None
            if relative is None:
                query = queries[:, rows] * scale
                scores = query @ key.mT
            else:
                query, position_query = ((queries[:, rows] + bias[group]) * scale for bias in relative[:2])
                positions = relative.positions[group, _distances(rows, length)].contiguous()
                scores = torch.baddbmm(relative_shift(position_query @ positions.mT, length), query, key.mT)
            if valid is not None:
                scores.masked_fill_(~valid[clip], -math.inf)
            yield _Piece(clip, group, rows, query, key, value, *_exponentials(scores), position_query, positions)


class _Piecewise(torch.autograd.Function):
    """Keeps only its inputs for the backward pass, which works each piece's weights out again."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, valid: Tensor | None, *relative: Tensor) -> Tensor:
        attended = torch.empty_like(qkv[:, :, 0], memory_format=torch.contiguous_format)
        with torch.autocast("cpu", enabled=False):
            for piece in _pieces(qkv, valid, Relative(*relative) if relative else None):
                by_head = piece.weights @ piece.value / piece.sums
                attended[piece.clip, piece.rows, piece.heads] = by_head.transpose(0, 1)
        ctx.save_for_backward(attended, qkv, valid, *relative)
        return attended

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        attended, qkv, valid, *relative = ctx.saved_tensors
        length = qkv.shape[1]
        scale = qkv.shape[-1] ** -0.5
        # Chunks of queries add to the same keys' gradients, and those sums want fp32.
        precise = torch.promote_types(qkv.dtype, torch.float32)
        d_qkv = torch.zeros_like(qkv, dtype=precise if relative else None)
        d_relative = [torch.zeros_like(part, dtype=d_qkv.dtype) for part in relative]
        with torch.autocast("cpu", enabled=False):
            for piece in _pieces(qkv, valid, Relative(*relative) if relative else None):
                heads = piece.heads
                rows = piece.rows
                d_query, d_key, d_value = d_qkv[piece.clip, :, :, heads].permute(1, 2, 0, 3)
                d_attended = gradients[0][piece.clip, rows, heads].transpose(0, 1).contiguous() / piece.sums
                by_head = attended[piece.clip, rows, heads].transpose(0, 1)
                through_sums = (d_attended.to(precise) * by_head).sum(2, keepdim=True)
                d_scores = torch.baddbmm(-through_sums.to(qkv.dtype), d_attended, piece.value.mT).mul_(piece.weights)
                d_value += piece.weights.mT @ d_attended
                d_key.add_(d_scores.mT @ piece.query, alpha=math.log(2))
                by_content = d_scores @ piece.key * scale
                d_query[:, rows] = by_content
                if piece.position_query is not None and piece.positions is not None:
                    by_distance = d_scores.new_zeros(*d_scores.shape[:2], piece.positions.shape[1])
                    relative_shift(by_distance, length).copy_(d_scores)
                    by_position = by_distance @ piece.positions * scale
                    d_query[:, rows] += by_position
                    d_relative[0][heads] += by_content.sum(1, keepdim=True)
                    d_relative[1][heads] += by_position.sum(1, keepdim=True)
                    d_positions = d_relative[2][heads, _distances(rows, length)]
                    d_positions.add_(by_distance.mT @ piece.position_query, alpha=math.log(2))
        return d_qkv, None, *d_relative
