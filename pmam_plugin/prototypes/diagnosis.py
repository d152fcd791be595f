"""How good a set of prototypes is."""

from collections.abc import Sequence

import numpy as np
import torch

from pmam_plugin.data.clip_arrays import ClipArrays
from pmam_plugin.errors import TrainingError

COUNTED_AT_A_TIME = 64  # clips


def prototype_usage(pseudo_labels: ClipArrays, clips: int) -> list[float]:
    """Each prototype's share of the frames of that many clips."""
    groups = torch.arange(clips).split(COUNTED_AT_A_TIME)
    totals = torch.stack([pseudo_labels.read(group.tolist()).sum((0, 1)) for group in groups]).double().sum(0)
    return torch.nn.functional.normalize(totals, p=1, dim=0).tolist()


def count_alive(usage: Sequence[float]) -> int:
    """Prototypes with at least a tenth of an even share of the frames. Too few of them is a collapse."""
    alive = sum(share >= 0.1 / len(usage) for share in usage)
    if alive < max(2, len(usage) // 10):
        raise TrainingError(
            f"The prototypes collapsed: {alive} of {len(usage)} are alive, and one holds {max(usage):.0%} of the "
            "frames. Check that the audio is not mostly digital silence; after the first round, lower pretrain.rate."
        )
    return alive


def point_biserial(pseudo: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Correlations `[C+1,K]` of `truth[frames,C]`, and last of no class at all, with `pseudo[frames,K]`."""
    active = np.column_stack([truth, ~truth.any(1)]).astype(float)
    centred = [columns - columns.mean(0) for columns in (active, pseudo.astype(float))]
    classes, prototypes = (columns / np.linalg.norm(columns, axis=0).clip(1e-12) for columns in centred)
    return classes.T @ prototypes
