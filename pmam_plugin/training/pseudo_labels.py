"""The E-step of pretraining: fit prototypes to a trunk's frames, and label the frames with them."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.config.settings import PretrainSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.hardware import autocast, full_precision
from pmam_plugin.models.pmam import Layer, PmamTrunk
from pmam_plugin.prototypes.clustering import Prototypes
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.inference import own_batches, sample_positions

SAMPLED_SHARE = 0.1  # of a clip's frames; neighbours are nearly alike, so more would add little


def clustered_layer(settings: PretrainSettings, number: int) -> Layer:
    """Whose frames the round of that number clusters (section III-C of the paper)."""
    if number == 1:
        return "backbone"
    return "pooled" if settings.later_rounds == "afresh" else "encoder"


class PseudoLabeller:
    """The E-step of the round of that `number`. It puts the trunk on the cluster's device, in eval mode."""

    def __init__(self, trunk: PmamTrunk, settings: PretrainSettings, number: int, cluster: Cluster) -> None:
        self.trunk = trunk.to(cluster.device).eval()
        self.settings = settings.prototypes
        self.layer = clustered_layer(settings, number)
        self.cluster = cluster

    @torch.no_grad()
    def fit_prototypes(self, clips: Dataset[Batch], positions: Sequence[int], seed: int) -> Prototypes:
        """Fitted to a sample of those clips' frames. Every process gets the same, on its device."""
        sample = self._sample_frames(clips, positions, seed)
        return self.cluster.on_main(partial(self._fitted, sample)).to(self.cluster.device)

    def label(self, prototypes: Prototypes, batch: Batch) -> Tensor:
        """`[B,T,K]`: each frame's posterior over the prototypes, and zeros on padding."""
        frames = self._frames(batch)
        with full_precision(frames):
            return prototypes.posterior(frames) * self.trunk.attended_frames(batch.valid)[..., None]

    def _frames(self, batch: Batch) -> Tensor:
        with autocast(self.cluster.precision, self.cluster.device):
            return self.trunk.frames_at(self.layer, batch).float()

    def _sample_frames(self, clips: Dataset[Batch], positions: Sequence[int], seed: int) -> Tensor:
        wanted = self.settings.sample_frames
        chosen = sample_positions(positions, math.ceil(wanted / (SAMPLED_SHARE * self.trunk.grid.frames)), seed)
        per_clip = math.ceil(wanted / len(chosen))
        own = []
        for batch in own_batches(self.cluster, clips, chosen, "sampling frames"):
            for frames, attended in zip(self._frames(batch), self.trunk.attended_frames(batch.valid), strict=True):
                own.append(frames[attended][torch.randperm(int(attended.sum()))[:per_clip]].cpu())
        sample = torch.cat([part for parts in self.cluster.gather(own) for part in parts])
        del own  # gigabytes, which the shuffle is about to copy again
        return sample[torch.randperm(len(sample))[:wanted]]

    def _fitted(self, sample: Tensor) -> Prototypes:
        prototypes = Prototypes(self.settings, sample.shape[1]).to(self.cluster.device)
        prototypes.fit(sample.to(self.cluster.device))
        return prototypes.cpu()
