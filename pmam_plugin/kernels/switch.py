"""The switch for the speed-ups. It holds for the whole process."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, get_args

from torch import nn

Speedup = Literal["attention", "gru", "band_filter", "dropout", "depthwise", "folding", "compile", "cuda_graph"]
ALL_SPEEDUPS: tuple[Speedup, ...] = get_args(Speedup)

_turned_off: tuple[Speedup, ...] = ()


def is_on(speedup: Speedup) -> bool:
    """Whether that speed-up may be used, where the hardware allows it."""
    return speedup not in _turned_off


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
