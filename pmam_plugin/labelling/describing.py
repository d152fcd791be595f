"""Describing stretches by the prototypes that they hold."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.labelling.choosing import Pool
from pmam_plugin.labelling.hearing import Heard
from pmam_plugin.labelling.known import Known
from pmam_plugin.prototypes.clustering import KMeans

NEIGHBOURHOOD = 20  # stretches
PROTOTYPES, ITERATIONS = 64, 8
SAMPLED_MOMENTS, ODD_MOMENTS = 20_000, 2000
STRETCHES_AT_A_TIME = 1024


def pool_of(
    candidates: Sequence[Heard], examples: Sequence[Heard], known: Known, classes: Sequence[str], seed: int
) -> Pool:
    """The candidates and then the labelled examples, described by prototypes that are fitted to them all."""
    heard = [*candidates, *examples]
    present = np.zeros((len(heard), len(classes)), bool)
    for number, one in enumerate(examples, len(candidates)):
        events = known.training[one.path].events
        present[number] = np.isin(classes, [e.label for e in events if e.onset < one.offset and e.offset > one.onset])
    span = NEIGHBOURHOOD * max(one.seconds for one in heard)
    resolved = {path: str(path.resolve()) for path in {one.path for one in heard}}
    places = [f"{one.onset // span} {resolved[one.path]}" for one in heard]
    return Pool(
        seconds=np.array([one.seconds for one in heard]),
        neighbourhoods=np.unique(places, return_inverse=True)[1],
        amounts=_amounts(torch.stack([one.moments for one in heard]), seed),
        peaks=np.stack([one.peaks for one in heard]),
        labelled=np.arange(len(heard)) >= len(candidates),
        present=present,
    )


def _amounts(moments: Tensor, seed: int) -> np.ndarray:
    """`moments[N,MOMENTS,D]` to `[N,K]`. The run's own prototypes would know nothing of sounds that are new here."""
    rows = moments.flatten(0, 1)
    groups = moments.split(STRETCHES_AT_A_TIME)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        sample = rows[torch.randperm(len(rows))[:SAMPLED_MOMENTS]].float()
        prototypes = KMeans(min(PROTOTYPES, len(sample)), sample.shape[1], ITERATIONS)
        prototypes.fit(sample)
        if len(sample) < len(rows):  # a rare sound may not be in the sample, and then fits no prototype
            misfits = torch.cat([torch.cdist(some.flatten(0, 1).float(), prototypes.means).amin(1) for some in groups])
            prototypes.fit(torch.cat([rows[misfits.topk(ODD_MOMENTS).indices].float(), sample]))
    return torch.cat([prototypes.posterior(some.float()).sum(1) for some in groups]).numpy()
