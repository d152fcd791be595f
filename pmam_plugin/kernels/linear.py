"""A Transformer's large linear layers, with less memory and fewer passes than autograd takes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pmam_plugin.hardware import full_precision, working_type
from pmam_plugin.kernels.switch import is_on


def linear(layer: Any, inputs: Tensor, *, gelu_first: bool = False) -> Tensor:
    """`layer(inputs)`, or `layer(gelu(inputs))`, whether it is an `nn.Linear` or peft's LoRA around one."""
    if not is_on("linear"):
        return layer(F.gelu(inputs) if gelu_first else inputs)
    adapters: tuple[Tensor, ...] = ()
    if hasattr(layer, "lora_A"):
        adapters = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    learning = torch.is_grad_enabled() and any(part.requires_grad for part in (inputs, layer.weight, *adapters))
    if gelu_first and not (learning and inputs.is_cpu):  # a GPU has the memory to keep the GELU
        inputs, gelu_first = F.gelu(inputs), False
    if not (learning and (inputs.is_cpu or adapters)):
        return layer(inputs)
    working = working_type(inputs)
    with full_precision(inputs):
        return _Linear.apply(working, gelu_first, layer.weight, layer.bias, *adapters)


def _merged(weight: Tensor, adapters: list[Tensor], dtype: torch.dtype) -> Tensor:
    return (torch.addmm(weight, adapters[1], adapters[0]) if adapters else weight).to(dtype)


class _Linear(torch.autograd.Function):
    """LoRA is added to the weights instead of the far larger outputs. The GELU and the cast weights are not kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gelu_first: bool, weight: Tensor, bias: Tensor, *adapters: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, *adapters)
        ctx.gelu_first = gelu_first
        merged = _merged(weight, list(adapters), inputs.dtype)
        return F.linear(F.gelu(inputs) if gelu_first else inputs, merged, bias.to(inputs.dtype))

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, *adapters = ctx.saved_tensors
        for_inputs, _, for_weight, for_bias, *_ = ctx.needs_input_grad
        rows, d_rows = (F.gelu(inputs) if ctx.gelu_first else inputs).flatten(0, -2), gradients[0].flatten(0, -2)
        d_inputs, d_adapters = None, []
        if for_inputs:
            d_inputs = (d_rows @ _merged(weight, adapters, rows.dtype)).view_as(inputs)
            d_inputs = torch.ops.aten.gelu_backward(d_inputs, inputs) if ctx.gelu_first else d_inputs
        if adapters:
            down, up = (adapter.to(rows.dtype) for adapter in adapters)
            d_adapters = [(d_rows @ up).T @ rows, ((rows @ down.T).T @ d_rows).T]
        return d_inputs, None, d_rows.T @ rows if for_weight else None, d_rows.sum(0) if for_bias else None, *d_adapters
