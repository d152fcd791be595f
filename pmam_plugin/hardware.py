"""What the machine can do: devices, precision and memory."""

import functools
import importlib.util
import os
import re
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from pmam_plugin.errors import InputError, TrainingError

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
AMPERE = (8, 0)  # the compute capability from which a card has bf16


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """That device, once it has been seen to work. By default a GPU, if there is one."""
    wanted = wanted or ("cuda" if torch.cuda.is_available() else "cpu")
    if str(wanted).partition(":")[0] not in ("cpu", "cuda"):
        reason = "Apple's GPUs are not supported. " if str(wanted).startswith("mps") else ""
        raise InputError(f"The device '{wanted}' cannot be used. {reason}Choose cpu, cuda, or one such as cuda:1.")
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


def why_no_gpu() -> str:
    """A sentence if NVIDIA's driver is installed but torch can use no GPU, and otherwise nothing."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return ""
    if not torch.backends.cuda.is_built():
        return f"This machine has an NVIDIA driver, but torch {torch.__version__} is built without CUDA."
    if "CUDA_VISIBLE_DEVICES" in os.environ and os.environ["CUDA_VISIBLE_DEVICES"] in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU."
    return f"torch {torch.__version__} finds no GPU. It needs an NVIDIA driver for CUDA {torch.version.cuda}."


def is_out_of_memory(error: BaseException) -> bool:
    """Only the GPU's allocator has a class for this. CUDA itself, cuBLAS and the CPU's allocator say it in words."""
    return bool(re.search("out of memory|ALLOC_FAILED|DefaultCPUAllocator", str(error)))


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Inside, running out of memory is one message, which ends with that advice."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(f"The device ran out of memory. {advice}") from error


def choose_precision(wanted: str, device: torch.device) -> str:
    """Resolve `auto` to the fastest precision that the device has natively."""
    if wanted not in PRECISIONS:
        raise InputError(f"The precision is one of {', '.join(PRECISIONS)}, not '{wanted}'.")
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= AMPERE else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def inference_batch(device: torch.device) -> int:
    """Clips at a time. A GPU gets through a few faster than Python can queue them."""
    return 32 if device.type == "cuda" else 8


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Triton, and so torch.compile, needs a GPU from Ampere on, and a C compiler with Python's headers."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= AMPERE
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


def working_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type in which a linear layer would take that tensor: autocast's, if it is on."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
