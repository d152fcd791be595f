"""Taking only some hours of a great deal of unlabelled audio."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmam_plugin.corpus.contents import Corpus, Recording
from pmam_plugin.data.clips import SPARE_TAIL


def cap_unlabelled(corpus: Corpus, hours: float | None, clip_seconds: float, seed: int) -> Corpus:
    """The corpus with at most `hours` of unlabelled clips, in which a short recording counts as a whole clip.

    Nothing is decoded: a long recording keeps its chosen clips as `excerpts`, and only those are converted.
    """
    if hours is None or "unlabeled" not in corpus.splits:
        return corpus
    split = corpus.splits["unlabeled"]
    wanted = max(int(hours * 3600 / clip_seconds), 1)
    lengths = np.array([recording.duration / clip_seconds for recording in split.recordings])
    if np.ceil(lengths - SPARE_TAIL).clip(min=1).sum() <= wanted:
        return corpus
    chosen = _spread(np.floor(lengths).clip(min=1).astype(int), wanted, np.random.default_rng(seed))
    recordings = tuple(_excerpted(split.recordings[number], clips, clip_seconds) for number, clips in chosen.items())
    return replace(corpus, splits=corpus.splits | {"unlabeled": replace(split, recordings=recordings)})


def _spread(counts: np.ndarray, wanted: int, rng: np.random.Generator) -> dict[int, list[int]]:
    """By recording, the numbers of its chosen clips: one at random from each of `wanted` equal parts of all clips."""
    ends = counts.cumsum()
    parts = min(wanted, ends[-1])
    edges = np.arange(parts + 1) * ends[-1] // parts
    places = rng.integers(edges[:-1], edges[1:])
    owners = np.searchsorted(ends, places, side="right")
    chosen = defaultdict(list)
    for owner, clip in zip(owners.tolist(), (places - (ends - counts)[owners]).tolist(), strict=True):
        chosen[owner].append(clip)
    return chosen


def _excerpted(recording: Recording, clips: Sequence[int], clip_seconds: float) -> Recording:
    if recording.duration <= clip_seconds * (1 + SPARE_TAIL):
        return recording
    return replace(recording, excerpts=tuple((clip * clip_seconds, (clip + 1) * clip_seconds) for clip in clips))
