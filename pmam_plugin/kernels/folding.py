"""A convolutional network for inference on a CPU: its batch norms folded in, and its weights cast once."""

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from pmam_plugin.hardware import working_dtype
from pmam_plugin.kernels.switch import has_hooks, is_on


class Folded:
    """Holds a folded copy of a network, outside its owner's state, until the network is changed in any way."""

    def __init__(self) -> None:
        self._copies: dict[torch.dtype, nn.Module] = {}
        self._originals: list[nn.Module] = []
        self._weights = b""

    def keep(self, network: nn.Module, precision: str) -> None:
        """Fold a network in eval mode, in which each batch norm is registered just after the convolution before it."""
        if not next(network.parameters()).is_cpu or precision not in ("fp32", "bf16"):
            return
        self._originals = list(network.modules())
        self._weights = _weights_of(self._originals)
        folded = copy.deepcopy(network)
        for parent in list(folded.modules()):
            for (name, layer), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
                if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, name, fuse_conv_bn_eval(layer, norm))
                    setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))  # timm's hold their activation
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._copies = {dtype: folded.to(dtype).to(memory_format=torch.channels_last)}

    def instead_of(self, network: nn.Module, inputs: Tensor) -> nn.Module:
        """The copy if it suits this call, or else the network itself."""
        is_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if not (self._copies and is_inference and inputs.is_cpu and is_on("folding")):
            return network
        modules = list(network.modules())
        if has_hooks(modules) or any(module.training for module in modules):
            return network
        if modules != self._originals or _weights_of(modules) != self._weights:
            self._copies = {}
        return self._copies.get(working_dtype(inputs), network)


def _weights_of(modules: list[nn.Module]) -> bytes:
    """The values themselves are compared, as a change through `.data` leaves no other trace. It takes 1 ms."""
    tensors = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    return b"".join(tensor.data.float().numpy().ravel("K").data for tensor in tensors if tensor is not None)
