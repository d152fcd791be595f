"""CUDA graphs. Python takes longer to queue a step's thousand kernels than the GPU takes to run them."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pmam_plugin.kernels.switch import agree, give_up, has_hooks, is_on

log = logging.getLogger(__name__)

Losses = dict[str, Tensor]
Work = Callable[[Any], Losses]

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


class _Recording:
    """A graph of one step, with the tensors that it reads and those that it fills."""

    def __init__(self, work: Work, network: nn.Module, inputs: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.inputs = inputs
        self.assumptions = _assumptions(network, inputs)
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # which a failed capture does not go back to by itself
            torch.cuda.graph(self.graph, capture_error_mode="thread_local"),  # the loader's thread pins memory
        ):
            self.losses = work(inputs)
        self.gradients = {parameter: parameter.grad for parameter in network.parameters()}

    def replay(self, inputs: Any) -> Losses:
        for recorded, fresh in zip(_tensors(self.inputs), _tensors(inputs), strict=True):
            recorded.copy_(fresh)
        self.graph.replay()
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        return {name: value.clone() for name, value in self.losses.items()}


class _Outcome(NamedTuple):
    losses: list[Tensor]
    gradients: list[Tensor]


class Replay:
    """Calls `work`, a forward and backward pass of `network`, for the first few steps, and then replays its kernels.

    Its argument holds tensors, in tuples, and the network has no gradients when it is called. Work that waits for the
    GPU, or draws random numbers on the CPU, cannot be replayed and is called every time.
    """

    def __init__(self, work: Work, network: nn.Module) -> None:
        self.work = work
        self.network = network
        self.calls = 0
        self.replayable = False
        self.recording: _Recording | None = None

    def __call__(self, inputs: Any) -> Losses:
        self.calls += 1
        if self.calls == WARM_UP + 1:
            return self._watch(inputs)
        if not (self.replayable and is_on("cuda_graph")):
            return self.work(inputs)
        if self.recording and self.recording.assumptions != _assumptions(self.network, inputs):
            self._release()
        is_due_for_a_check = (self.calls - WARM_UP - 1).bit_count() == 1  # a power of two
        if self.recording and not is_due_for_a_check:
            return self.recording.replay(inputs)
        return self._check_and_record(inputs)

    def _check_and_record(self, inputs: Any) -> Losses:
        """Take one step in up to three ways: by the graph so far, as usual, and by a new graph. They must agree.

        A graph keeps a whole step's memory to itself, so the ordinary step waits until the old graph is gone.
        """
        rewind = _rewinder(self.network)
        replayed = []
        if self.recording:
            replayed.append(self._outcome(self.recording.replay(inputs)))
            self._release()
            rewind()
        expected = self._outcome(self.work(inputs))
        rewind()
        try:
            self.recording = _Recording(self.work, self.network, inputs)
            losses = self.recording.replay(inputs)
            replayed.append(self._outcome(losses))
            if all(agree(one.losses, expected.losses) and agree(one.gradients, expected.gradients) for one in replayed):
                return losses
            give_up("cuda_graph", "a replayed step differs from an ordinary one")
        except RuntimeError as error:
            give_up("cuda_graph", error)
        self._release()
        rewind()
        return self.work(inputs)

    def _outcome(self, losses: Losses) -> _Outcome:
        gradients = [parameter.grad for parameter in self.network.parameters()]
        return _Outcome(list(losses.values()), [gradient.clone() for gradient in gradients if gradient is not None])

    def _release(self) -> None:
        torch.cuda.synchronize()
        self.recording = None
        self.network.zero_grad()
        torch.cuda.empty_cache()

    def _watch(self, inputs: Any) -> Losses:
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


def _assumptions(network: nn.Module, inputs: Any) -> list[object]:
    """What a graph holds fixed. Above all it holds addresses, and a GRU's change with every `.to(device)`."""
    return [
        *((tensor.data_ptr(), tensor.requires_grad) for tensor in (*network.parameters(), *network.buffers())),
        *(module.training for module in network.modules()),
        *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(inputs)),
    ]


def _rewinder(network: nn.Module) -> Callable[[], None]:
    """A function that undoes a forward and backward pass: its gradients, running statistics and random numbers."""
    buffers = {buffer: buffer.clone() for buffer in network.buffers()}
    generator = torch.cuda.get_rng_state()

    def rewind() -> None:
        network.zero_grad()
        for buffer, before in buffers.items():
            buffer.copy_(before)
        torch.cuda.set_rng_state(generator)

    return rewind


def _tensors(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _cpu_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
