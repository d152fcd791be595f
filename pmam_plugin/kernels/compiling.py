"""torch.compile for the few functions that take most of a step. A block is compiled once, however many there are."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

from pmam_plugin.hardware import is_out_of_memory
from pmam_plugin.kernels.switch import give_up, is_on

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Padding's copies cost more than they save. An online softmax does not fit the tagging branch, and warns of that.
OPTIONS: dict[str, Any] = {"shape_padding": False, "online_softmax": False}
_compiling = ContextVar("compiling", default=False)


def compilable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function that runs compiled inside `compiling()`, and as it is elsewhere or if the compiler fails."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False, options=OPTIONS))

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not (_compiling.get() and is_on("compile")):
            return function(*arguments, **keywords)
        try:
            return compiled()(*arguments, **keywords)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            result = function(*arguments, **keywords)  # which raises the error again, if it is the function's own
            give_up("compile", error)
            return result

    return call


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, `compilable` functions run compiled."""
    before = _compiling.set(True)
    try:
        with (
            # Each phase, role and batch size has a version of its own, which is more than torch expects. And a block
            # is too small to be worth splitting for DDP.
            torch._dynamo.config.patch(recompile_limit=64, optimize_ddp=False),
            # A backward pass that cannot be compiled then fails while it is still possible to do without.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            yield
    finally:
        _compiling.reset(before)
