"""A convolutional network for inference on a CPU: its batch norms folded in, and its weights cast once."""

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from pmam_plugin.hardware import working_dtype
from pmam_plugin.kernels.switch import has_hooks, is_on

SAMPLED_VALUES = 16  # of each tensor


class Folded:
    """Holds a folded copy of a network, outside its owner's state, until the network is changed."""

    def __init__(self) -> None:
        self._copies: dict[torch.dtype, nn.Module] = {}
        self._snapshot: _Snapshot | None = None

    def keep(self, network: nn.Module, precision: str) -> None:
        """Fold a network in eval mode, in which each batch norm is registered just after the convolution before it."""
        if not next(network.parameters()).is_cpu or precision not in ("fp32", "bf16"):
            return
        if any(tensor.is_inference() for tensor in network.parameters()):  # torch does not count changes to those
            return
        self._snapshot = _Snapshot(list(network.modules()))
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
        if not (self._snapshot and is_inference and inputs.is_cpu and is_on("folding")):
            return network
        modules = list(network.modules())
        if has_hooks(modules) or any(module.training for module in modules):
            return network
        if not self._snapshot.matches(modules):
            self._copies = {}
            self._snapshot = None
        return self._copies.get(working_dtype(inputs), network)


class _Snapshot:
    """Tells whether a network has changed. Comparing all its weights would take as long as folding saves on one window.

    torch counts the changes made in place, but for those through `.data` or by a fused optimiser. A sample shows these,
    unless they touch only a part of a tensor.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.versions = _versions(modules)
        flat = [tensor.data.as_strided([tensor.numel()], [1]) for tensor in _tensors(modules) if tensor.ndim]
        self.views = [values[:: len(values) // SAMPLED_VALUES + 1] for values in flat]
        self.sample = torch.cat(self.views)

    def matches(self, modules: list[nn.Module]) -> bool:
        return (
            modules == self.modules and _versions(modules) == self.versions and torch.cat(self.views).equal(self.sample)
        )


def _versions(modules: list[nn.Module]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), -1 if tensor.is_inference() else tensor._version) for tensor in _tensors(modules)]


def _tensors(modules: list[nn.Module]) -> list[Tensor]:
    tensors = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    return [tensor for tensor in tensors if tensor is not None]
