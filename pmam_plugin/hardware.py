"""What the machine can do: devices, precision and memory."""

import ctypes
import platform
from contextlib import AbstractContextManager

import torch


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_precision(wanted: str, device: torch.device) -> str:
    """Resolve `auto` to the fastest precision that the device has natively."""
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


def reuse_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, only to fault it in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
