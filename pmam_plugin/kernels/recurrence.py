"""A bidirectional GRU that is quick on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def run_gru(gru: nn.GRU, frames: Tensor) -> Tensor:
    """What a bidirectional `gru` gives for `frames[B,T,D]`. Only the recurrence itself is in fp32."""
    frames = frames.transpose(0, 1).contiguous()
    weights: list[Tensor] = list(gru.parameters())
    for start in range(0, len(weights), 8):  # a layer has four for each direction
        input_weight, state_weight, input_bias, state_bias = (weights[start + at : start + 8 : 4] for at in range(4))
        forwards = F.linear(frames, input_weight[0], input_bias[0])
        backwards = F.linear(frames, input_weight[1], input_bias[1]).flip(0)
        gates = torch.stack([forwards, backwards], 1).float()
        states = _Recurrence.apply(gates, torch.stack(state_weight), torch.stack(state_bias))
        frames = torch.cat([states[:, 0], states[:, 1].flip(0)], 2)
    return frames.transpose(0, 1).contiguous()


class _Recurrence(torch.autograd.Function):
    """Both directions at once. Whatever does not depend on the step before is done for all steps together."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(ctx: Any, from_inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`from_inputs[T,2,B,3H]` holds the inputs' part of the reset, update and new gates."""
        width = weight.shape[2]
        transposed = weight.mT.contiguous()
        bias = bias[:, None]
        gates = from_inputs.clone()
        from_states = torch.empty_like(from_inputs)
        states = gates.new_zeros(len(gates) + 1, *gates.shape[1:3], width)
        steps = zip(
            states,
            states[1:],
            from_states,
            *from_states.split(2 * width, 3),
            gates[..., : 2 * width],
            *gates.chunk(3, 3),
            strict=False,
        )
        for state, next_state, from_state, to_switches, to_new, switches, reset, update, new in steps:
            torch.baddbmm(bias, state, transposed, out=from_state)
            switches.add_(to_switches).sigmoid_()
            torch.lerp(new.addcmul_(reset, to_new).tanh_(), state, update, out=next_state)
        ctx.save_for_backward(gates, from_states, states, weight)
        return states[1:]

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, from_states, states, weight = ctx.saved_tensors
        reset, update, new = gates.chunk(3, 3)
        to_new = from_states.chunk(3, 3)[2]
        # How each gate's input moves the next state. The loop multiplies these by that state's gradient.
        by_new = (1 - update) * (1 - new * new)
        by_reset = by_new * to_new * reset * (1 - reset)
        by_update = (states[:-1] - new) * update * (1 - update)
        d_gates = torch.stack([by_reset, by_update, by_new * reset], 3)
        d_states = torch.cat([torch.zeros_like(states[:1]), gradients[0]])
        steps = zip(d_states, d_states[1:], d_states[1:, :, :, None], d_gates, d_gates.flatten(3), update, strict=False)
        for d_earlier, d_state, d_state_by_gate, d_step, d_flat, kept in reversed(list(steps)):
            d_step.mul_(d_state_by_gate)
            d_earlier.addcmul_(d_state, kept).baddbmm_(d_flat, weight)
        d_from_states = d_gates.flatten(3)
        d_weight = torch.einsum("tdbg,tdbh->dgh", d_from_states, states[:-1])
        d_bias = d_from_states.sum((0, 2))
        d_gates[:, :, :, 2] = by_new * d_states[1:]  # the reset gate does not touch the inputs' part
        return d_from_states, d_weight, d_bias
