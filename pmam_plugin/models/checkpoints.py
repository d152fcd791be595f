"""Other projects' PyTorch files, read without running any code that they hold."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pmam_plugin.errors import InputError

_NUMBER = np.float64(0)
# The baseline's checkpoints hold NumPy numbers, under NumPy 1's name or 2's, which torch.load does not take unasked.
NUMPY_NUMBERS: list[Any] = [
    *((_NUMBER.__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    type(_NUMBER.dtype),
]


def read_checkpoint(path: str | Path) -> Any:
    try:
        with torch.serialization.safe_globals(NUMPY_NUMBERS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"{path}: damaged, or not a PyTorch file that holds only weights.") from error
