"""Other labels for the same clips, for two-stage training and self-training. Give one to `Clips.relabelled`."""

from collections.abc import Mapping, Sequence

import torch

from pmam_plugin.data.batch import Batch


def without_times(batch: Batch, positions: Sequence[int]) -> Batch:
    """Strong labels count only as weak ones."""
    return batch._replace(has_strong=torch.zeros_like(batch.has_strong))


def with_tags(tags: Mapping[int, list[int]], batch: Batch, positions: Sequence[int]) -> Batch:
    """The clips at the positions in `tags` get those classes, by column, as weak labels."""
    is_tagged = torch.tensor([position in tags for position in positions])
    weak = batch.weak.clone()
    for row, position in enumerate(positions):
        weak[row, tags.get(position, [])] = 1
    judged = None if batch.judged is None else batch.judged.masked_fill(is_tagged[:, None, None], 1)
    return batch._replace(weak=weak, has_weak=batch.has_weak | is_tagged, judged=judged)


def with_own_labels(batch: Batch, positions: Sequence[int]) -> Batch:
    """A model's frame scores, in `pseudo`, become the targets wherever the corpus has none.

    A class that a clip's tags rule out stays absent. `has_strong` stays the corpus's, so tags keep their own loss.
    """
    assert batch.pseudo is not None
    allowed = batch.weak.where(batch.has_weak[:, None] & batch.weak_is_known & ~batch.has_strong[:, None], 1)
    guessed = batch.pseudo * allowed[:, None] * batch.valid[..., None]
    known = batch.has_strong[:, None, None]
    if batch.judged is not None:
        known = known & (batch.judged > 0)
    strong = batch.strong.where(known, guessed)
    return batch._replace(
        strong=strong,
        weak=batch.weak.where(batch.weak_is_known, strong.amax(1)),
        pseudo=None,
        judged=None,
        self_labelled=~known.flatten(1).all(1),
    )
