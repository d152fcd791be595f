"""The switch for the speed-ups, which also turns off those that fail. It holds for the whole process."""

import logging
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from pmam_plugin.hardware import choose_precision, runs_triton, why_no_gpu

log = logging.getLogger(__name__)

Speedup = Literal[
    "attention", "triton", "gru", "band_filter", "dropout", "depthwise", "folding", "compile", "cuda_graph"
]
ALL_SPEEDUPS: tuple[Speedup, ...] = get_args(Speedup)
ON_A_GPU: dict[Speedup, str] = {
    "triton": "the Triton kernel",
    "cuda_graph": "the CUDA graph",
    "compile": "torch.compile",
}
TOLERANCE = 0.05  # of a tensor's norm; rounding to bf16 comes to about 0.01

_turned_off: tuple[Speedup, ...] = ()
_failed: tuple[Speedup, ...] = ()


def is_on(speedup: Speedup) -> bool:
    """Whether that speed-up may be used, where the hardware allows it."""
    return speedup not in _turned_off and speedup not in _failed


def give_up(speedup: Speedup, reason: str | Exception) -> None:
    """Turn off one of a GPU's speed-ups for good, with a warning."""
    global _failed
    _failed = (*_failed, speedup)
    cause = textwrap.shorten(str(reason), 200) or type(reason).__name__
    log.warning("Going on more slowly, without %s: %s", ON_A_GPU[speedup], cause)


def agree(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether a speed-up's results are the expected ones, but for rounding."""
    if len(ours) != len(expected):
        return False
    sizes = torch.stack([tensor.float().norm() for tensor in expected])
    gaps = torch.stack([(one.float() - other).norm() for one, other in zip(ours, expected, strict=True)])
    if not sizes.isfinite().all():  # as fp16 gradients are while their scale is being found; the step is skipped
        return True
    floor = sizes.norm() / 100  # a gradient that should be zero is all rounding
    return bool((gaps <= TOLERANCE * (sizes + floor)).all())


def describe_device(device: torch.device, precision: str, training: Sequence[Speedup] = ()) -> str:
    """One line with the device, the precision and the speed-ups that are on. `training` names those for its steps."""
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} ({device})"
        wanted: list[Speedup] = ["triton", *training]
        usable = [speedup for speedup in wanted if speedup == "cuda_graph" or runs_triton(device)]
        on = ", ".join(ON_A_GPU[speedup] for speedup in usable if is_on(speedup))
    else:
        name = "CPU"
        on = "the CPU kernels" if is_on("attention") else ""
    line = f"Device: {name}. Precision: {choose_precision(precision, device)}. Speed-ups available: {on or 'none'}."
    return f"{line} {why_no_gpu()}".rstrip()


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether someone watches these modules, whose `forward` a speed-up must then not skip."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def speedups(enabled: bool) -> AbstractContextManager[None]:
    """Inside `with speedups(False):`, networks run on torch's own operations, with no compiling and no CUDA graph.

    `speedups(True)` changes nothing, so a run's default setting does not undo a switch around it.
    """
    return without() if enabled else without(*ALL_SPEEDUPS)


@contextmanager
def without(*names: Speedup) -> Iterator[None]:
    """Turn off only those speed-ups, as when one is timed."""
    global _turned_off
    before = _turned_off
    _turned_off = (*before, *names)
    try:
        yield
    finally:
        _turned_off = before
