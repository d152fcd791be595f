"""The checkpoints of github.com/fschmid56/PretrainedSED (Schmid et al., arXiv 2409.09546; MIT)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pmam_plugin.errors import InputError
from pmam_plugin.models.convert.checkpoints import download_checkpoint, read_checkpoint

RELEASE = "https://github.com/fschmid56/PretrainedSED/releases/download/v0.0.1"
TRAININGS = ("strong_1", "weak", "ssl")  # on AudioSet's strong labels, on its weak ones, and on none


def read_published(weights: str, family: str) -> Any:
    """The checkpoint in the file `weights`, or the published one of that name, such as `BEATs_strong_1`."""
    names = [f"{family}_{training}" for training in TRAININGS]
    if Path(weights).exists():
        return read_checkpoint(weights)
    if weights not in names:
        raise InputError(f"{weights}: neither a file nor one of the published {', '.join(names)}.")
    return download_published(weights)


def download_published(name: str) -> Any:
    """The published checkpoint of that name, through torch's cache."""
    return download_checkpoint(f"{RELEASE}/{name}.pt")


def under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One submodule's part of a state dict, under its own names."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
