"""torch.compile for the few functions that take most of a step. A block is compiled once, however many there are."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Padding's copies cost more than they save. An online softmax does not fit the tagging branch, and warns of that.
OPTIONS: dict[str, Any] = {"shape_padding": False, "online_softmax": False}
_compiling = ContextVar("compiling", default=False)


def compilable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function that runs compiled inside `compiling()`, and as it is elsewhere."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False, options=OPTIONS))

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        outermost = not torch.compiler.is_compiling() and _compiling.get()
        return (compiled() if outermost else function)(*arguments, **keywords)

    return call


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, `compilable` functions run compiled."""
    before = _compiling.set(True)
    try:
        # Each phase, role and batch size has a version of its own, which is more than torch expects. And a block is
        # too small to be worth splitting for DDP.
        with torch._dynamo.config.patch(recompile_limit=64, optimize_ddp=False):
            yield
    finally:
        _compiling.reset(before)
