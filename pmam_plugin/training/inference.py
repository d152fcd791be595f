"""Running a model over clips between phases of training. The processes share the work."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.sampling import loader
from pmam_plugin.hardware import autocast
from pmam_plugin.models.network import Trunk
from pmam_plugin.training.cluster.processes import Cluster

STATISTICS_CLIPS = 512


def sample_positions(positions: Sequence[int], count: int, seed: int) -> list[int]:
    """At most `count` of them, in order."""
    return sorted(np.random.default_rng(seed).permutation(positions)[:count].tolist())


def own_batches(cluster: Cluster, clips: Dataset[Batch], positions: Sequence[int], label: str) -> Iterator[Batch]:
    """This process's share of those clips, in order and on its device."""
    own = cluster.share_of(positions)
    groups = [own[start : start + cluster.inference_batch] for start in range(0, len(own), cluster.inference_batch)]
    for batch in cluster.progress(loader(clips, groups, cluster.workers, cluster.device), label):
        yield batch.to(cluster.device)


def store_arrays(
    cluster: Cluster, clips: Dataset[Batch], positions: range, store: ShardedArrays, compute: Callable[[Batch], Tensor]
) -> None:
    """Write what `compute` gives for each of those clips."""
    # A resumed stage may skip this, so it must leave the random numbers as they were.
    with torch.no_grad(), torch.random.fork_rng([]), autocast(cluster.precision, cluster.device):
        arrays = map(compute, own_batches(cluster, clips, positions, f"storing {store.field}"))
        store.write(arrays, len(positions), cluster.rank, cluster.world)
    cluster.wait_for_all()


def statistics_batches(cluster: Cluster, clips: Dataset[Batch], positions: range, seed: int) -> Iterator[Batch]:
    """Of a sample of those clips that is large enough for a norm's statistics."""
    return own_batches(cluster, clips, sample_positions(positions, STATISTICS_CLIPS, seed), "statistics")


@torch.no_grad()
def fit_position_norm(cluster: Cluster, trunk: Trunk, clips: Dataset[Batch], positions: range, seed: int) -> None:
    """Gather the statistics of `feature_norm=position`."""
    trunk.to(cluster.device).eval()
    with autocast(cluster.precision, cluster.device):
        trunk.fit_position_norm(statistics_batches(cluster, clips, positions, seed), cluster.add_up)
