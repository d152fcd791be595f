"""Losses, element by element and in fp32. `weighted_sum` and `shares` turn them into means over what counts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pmam_plugin.data.batch import Batch
from pmam_plugin.kernels.cuda_graph import is_known_code
from pmam_plugin.registry import Registry

LEAKY_SLOPE = 0.2
EPSILON = 1e-7

SupervisedLoss = Callable[[Tensor, Tensor], Tensor]  # probabilities and targets to losses, all of one shape


def cross_entropy(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Binary. Unlike torch's it passes NaN on, so that the trainer can stop with a reason."""
    return -(targets * (probabilities + EPSILON).log() + (1 - targets) * (1 - probabilities + EPSILON).log())


def weak_loss(probabilities: Tensor, batch: Batch, loss: SupervisedLoss = cross_entropy) -> Tensor:
    """That loss of clip scores `[B,C]`. A tag does not require the sound to be in every clip of a long recording."""
    elsewhere = batch.tagged_elsewhere
    if elsewhere is None:
        return loss(probabilities, batch.weak)
    in_recording = elsewhere + (1 - elsewhere) * probabilities
    present = loss(in_recording, torch.ones_like(batch.weak))
    absent = loss(probabilities, torch.zeros_like(batch.weak))
    return batch.weak * present + (1 - batch.weak) * absent


def squared_error(values: Tensor, targets: Tensor) -> Tensor:
    """The consistency loss, and MAT-SED's."""
    return (values - targets).square()


def shares(counted: Tensor) -> Tensor:
    """Weights that add up to 1 over what is counted, or to 0 if nothing is."""
    return counted / counted.sum().clamp_min(1)


def weighted_sum(losses: Tensor, weights: Tensor) -> Tensor:
    """With weights from `shares`, the mean of the losses that count."""
    return (losses * weights).sum()


def similarity(predictions: Tensor, means: Tensor) -> Tensor:
    """Cosines `[...,K]` between `predictions[...,D]` and the prototypes' `means[K,D]`."""
    return F.normalize(predictions.float(), dim=-1) @ F.normalize(means, dim=-1).T


def prototype_logits(cosines: Tensor, temperature: float) -> Tensor:
    """Equation 3, before its sigmoid."""
    return (2 * F.leaky_relu(cosines, LEAKY_SLOPE) - 1) / temperature


def prototype_bce(cosines: Tensor, pseudo: Tensor, temperature: float) -> Tensor:
    """Equation 4: each frame's loss `[...]` for `cosines[...,K]`, averaged over the prototypes."""
    logits = prototype_logits(cosines, temperature)
    return F.binary_cross_entropy_with_logits(logits, pseudo, reduction="none").mean(-1)


def info_nce(cosines: Tensor, pseudo: Tensor, temperature: float) -> Tensor:
    """The likeliest prototype is the one positive."""
    return -(cosines / temperature).log_softmax(-1).gather(-1, pseudo.argmax(-1, keepdim=True)).squeeze(-1)


def is_replayable(loss: object) -> bool:
    """Whether a CUDA graph may stand in for a loss. Another package's has to ask, with `allows_cuda_graph = True`."""
    return getattr(loss, "allows_cuda_graph", False) or is_known_code(loss)


FINETUNE_LOSSES: Registry[SupervisedLoss] = Registry("finetune_losses", bce=cross_entropy)
OBJECTIVES: Registry[Callable[[Tensor, Tensor, float], Tensor]] = Registry(
    "objectives", prototype_bce=prototype_bce, info_nce=info_nce
)
