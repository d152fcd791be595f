"""Clocks, the yardstick, and data for the benchmarks."""

import contextlib
import functools
import io
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.models.backbones.passt import ARCHITECTURE

PLAIN_FP32 = "runtime={precision: fp32, speedups: false}"


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def fastest(work: Callable[[], object], repeats: int = 3, *, warm: bool = True) -> float:
    """Seconds. The first call touches fresh memory, which can take longer than the work."""
    best = math.inf
    for number in range(repeats + warm):
        start = now()
        work()
        best = min(best, now() - start) if number or not warm else best
    return best


@functools.cache
def _passt() -> Any:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        from hear21passt.models.passt import get_model

        return get_model(ARCHITECTURE, pretrained=False).eval()


def passt_file(folder: Path) -> Path:
    """Random weights, which take as long as the published ones."""
    if not (folder / "passt.pt").exists():
        torch.save(_passt().state_dict(), folder / "passt.pt")
    return folder / "passt.pt"


class Yardstick:
    """One fp32 pass of hear21passt's own network over a 10 s clip, on the CPU. Each call times it once more."""

    seconds = math.inf

    @torch.no_grad()
    def __call__(self) -> None:
        reuse_freed_memory()  # or page faults would lengthen the yardstick, and flatter us
        network, mel = _passt(), torch.randn(1, 1, 128, 998)
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            self.seconds = min(self.seconds, fastest(lambda: network(mel), 1, warm=self.seconds == math.inf))
