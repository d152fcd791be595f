"""CUDA graphs. Python takes longer to queue a step's thousand kernels than the GPU takes to run them."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pmam_plugin.kernels.switch import has_hooks

log = logging.getLogger(__name__)

WARM_UP = 2  # steps in which kernels are compiled and chosen; the next is watched, and the one after it recorded
KNOWN_PACKAGES = ("pmam_plugin", "torch", "peft")


def is_known_code(part: object) -> bool:
    """Whether a class or a function is from a package whose steps are known to be the same each time."""
    return part.__module__.partition(".")[0] in KNOWN_PACKAGES


def allows_cuda_graph(module: nn.Module) -> bool:
    """A replay skips all Python, so it could silently change what another package's module or a hook computes.

    A class asks for a graph, for itself and all that it holds, with `allows_cuda_graph = True`. That is not inherited.
    """
    if has_hooks(module.modules()):
        return False
    if "allows_cuda_graph" in vars(type(module)):
        return bool(module.allows_cuda_graph)
    return is_known_code(type(module)) and all(allows_cuda_graph(child) for child in module.children())


class Replay:
    """Calls `work`, a forward and backward pass, for the first few steps, and from then on replays its kernels.

    Its argument holds tensors of unchanging shapes, in tuples. Work that waits for the GPU, or draws random numbers on
    the CPU, cannot be replayed and is called every time.
    """

    def __init__(self, work: Callable[[Any], dict[str, Tensor]]) -> None:
        self.work = work
        self.calls = 0
        self.replayable = False
        self.graph: torch.cuda.CUDAGraph | None = None  # its replays overwrite the gradients, so they must be kept

    def __call__(self, inputs: Any) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls == WARM_UP + 1:
            return self._watch(inputs)
        if not self.replayable:
            return self.work(inputs)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            self.inputs = inputs
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # the loader's thread pins memory
                self.losses = self.work(inputs)
        else:
            for recorded, fresh in zip(_tensors(self.inputs), _tensors(inputs), strict=True):
                recorded.copy_(fresh)
        self.graph.replay()
        return {name: value.clone() for name, value in self.losses.items()}

    def _watch(self, inputs: Any) -> dict[str, Tensor]:
        generators_before = _cpu_generators()
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                losses = self.work(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        self.replayable = not waited and _cpu_generators() == generators_before
        if not self.replayable:
            log.info("  This network needs the CPU during a step, so it trains without a CUDA graph.")
        return losses


def _tensors(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _cpu_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
