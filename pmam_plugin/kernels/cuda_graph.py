"""CUDA graphs. Python takes longer to queue a step's thousand kernels than the GPU takes to run them."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.data.batch import Batch

log = logging.getLogger(__name__)

Inputs = tuple[Batch, Sequence[Tensor]]
WARM_UP = 2  # steps in which kernels are compiled and chosen; the next is watched, and the one after it recorded


class Replay:
    """Calls `work`, a forward and backward pass, for the first few steps, and from then on replays its kernels.

    Work that waits for the GPU, or draws random numbers on the CPU, cannot be replayed and is called every time.
    """

    def __init__(self, work: Callable[[Inputs], dict[str, Tensor]]) -> None:
        self.work, self.calls, self.replayable = work, 0, False
        self.graph: torch.cuda.CUDAGraph | None = None  # its replays overwrite the gradients, so they must be kept

    def __call__(self, inputs: Inputs) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls == WARM_UP + 1:
            return self._watch(inputs)
        if not self.replayable:
            return self.work(inputs)
        if self.graph is None:
            self.graph, self.inputs = torch.cuda.CUDAGraph(), inputs
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # the loader's thread pins memory
                self.losses = self.work(inputs)
        else:
            for recorded, fresh in zip(_tensors(self.inputs), _tensors(inputs), strict=True):
                recorded.copy_(fresh)
        self.graph.replay()
        return {name: value.clone() for name, value in self.losses.items()}

    def _watch(self, inputs: Inputs) -> dict[str, Tensor]:
        before, mode = _cpu_generators(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                losses = self.work(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        self.replayable = not waited and _cpu_generators() == before
        if not self.replayable:
            log.info("  This network needs the CPU during a step, so it trains without a CUDA graph.")
        return losses


def _tensors(inputs: Inputs) -> list[Tensor]:
    return [tensor for tensor in (*inputs[0], *inputs[1]) if tensor is not None]


def _cpu_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
