"""What the machine can do: devices, precision and memory."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import warnings
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from pmam_plugin.errors import InputError

PRECISIONS = ("auto", "fp32", "bf16", "fp16")


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """That device, once it has been seen to work. By default a GPU, if there is one."""
    wanted = wanted or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        # A card that this torch has no kernels for is found only by running one. Its warnings say the same at length.
        with warnings.catch_warnings(action="ignore"):
            return torch.ones(1, device=wanted).add(1).device
    except (RuntimeError, AssertionError) as error:
        message = f"The device '{wanted}' cannot be used: {str(error).splitlines()[0]}"
        if str(wanted).startswith("cuda"):
            message += (
                f"\nThis is torch {torch.__version__}. It must be built for this card and its driver, and the card "
                'must have free memory. To use the CPU instead, set CUDA_VISIBLE_DEVICES="".'
            )
        raise InputError(message) from error


def choose_precision(wanted: str, device: torch.device) -> str:
    """Resolve `auto` to the fastest precision that the device has natively."""
    if wanted not in PRECISIONS:
        raise InputError(f"The precision is one of {', '.join(PRECISIONS)}, not '{wanted}'.")
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def inference_batch(device: torch.device) -> int:
    """Clips at a time. A GPU gets through a few faster than Python can queue them."""
    return 32 if device.type == "cuda" else 8


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Triton, and so torch.compile, needs a GPU from Ampere on, and a C compiler with Python's headers."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def autocast(wanted: str, device: torch.device) -> AbstractContextManager[object]:
    """Mixed precision on that device, unless `wanted` comes to fp32."""
    precision = choose_precision(wanted, device)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


def full_precision(like: torch.Tensor) -> AbstractContextManager[object]:
    """Turn mixed precision off on that tensor's device."""
    return torch.autocast(like.device.type, enabled=False)


def working_type(tensor: torch.Tensor) -> torch.Tensor:
    """Cast now what autocast would cast later, so that the smaller copy is the one that autograd keeps."""
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
