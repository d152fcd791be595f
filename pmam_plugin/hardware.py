"""What the machine can do: devices, precision and memory."""

import ctypes
import platform
from contextlib import AbstractContextManager

import torch

from pmam_plugin.errors import InputError

PRECISIONS = ("auto", "fp32", "bf16", "fp16")


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """By default a GPU, if there is one."""
    try:
        return torch.empty(0, device=wanted or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device '{wanted}' cannot be used: {str(error).splitlines()[0]}") from error


def choose_precision(wanted: str, device: torch.device) -> str:
    """Resolve `auto` to the fastest precision that the device has natively."""
    if wanted not in PRECISIONS:
        raise InputError(f"The precision is one of {', '.join(PRECISIONS)}, not '{wanted}'.")
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(wanted: str, device: torch.device) -> AbstractContextManager[object]:
    precision = choose_precision(wanted, device)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


def full_precision(like: torch.Tensor) -> AbstractContextManager[object]:
    return torch.autocast(like.device.type, enabled=False)


def cpu_working_type(tensor: torch.Tensor) -> torch.Tensor:
    """Cast now what the CPU's autocast would cast later, so that the smaller copy is the one that autograd keeps."""
    return tensor.to(torch.get_autocast_dtype("cpu")) if tensor.is_cpu and torch.is_autocast_enabled("cpu") else tensor


def reuse_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, only to fault it in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
