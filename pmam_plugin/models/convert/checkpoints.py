"""Other projects' PyTorch files, read without running any code that they hold."""

import logging
import pickle
import sys
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pmam_plugin.errors import InputError
from pmam_plugin.files import replacing

log = logging.getLogger(__name__)

_NUMBER = np.float64(0)
# The baseline's checkpoints hold NumPy numbers, under NumPy 1's name or 2's, which torch.load does not take unasked.
NUMPY_NUMBERS: list[Any] = [
    *((_NUMBER.__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    type(_NUMBER.dtype),
]


def read_checkpoint(path: str | Path) -> Any:
    """A file's tensors and plain values, on the CPU."""
    try:
        with torch.serialization.safe_globals(NUMPY_NUMBERS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path}: damaged, or not a PyTorch file that holds only weights.") from error


def download_checkpoint(url: str, read: Callable[[Path], Any] = read_checkpoint) -> Any:
    """Read a published file through torch's cache. Only a download that can be read enters that cache."""
    cached = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if cached.exists():
        try:
            return read(cached)
        except InputError:
            log.warning("%s is damaged, so it is downloaded again.", cached)
            cached.unlink(missing_ok=True)
    try:
        with replacing(cached) as draft:
            torch.hub.download_url_to_file(url, str(draft), progress=sys.stderr.isatty())
            return read(draft)  # torch does not notice a connection that ends early
    except (OSError, HTTPException, InputError) as error:
        reason = "it arrived cut off or damaged" if isinstance(error, InputError) else error
        raise InputError(f"Cannot download {cached.name} ({reason}). Get {url} and save it as {cached}.") from error
