"""Multiple-instance learning: a tag says that a class is somewhere in a recording, and not in each of its clips."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pmam_plugin.corpus.corpus import Recording

FEW_PARTS = 5  # up to this many, the loss alone finds the part that holds a tag
SURE = 0.9  # a clip that scores this holds the class, even if another scores more


def tag_shares(recordings: Sequence[Recording], classes: Sequence[str]) -> np.ndarray:
    """`[C]`: the share of those recordings that has each tag."""
    counts = Counter(tag for recording in recordings for tag in recording.tags or ())
    return np.array([counts[name] / len(recordings) for name in classes], np.float32)


def chance_of_a_tag_from_elsewhere(shares: np.ndarray, parts: int) -> np.ndarray:
    """`[C]`: the chance that a recording has a tag although one of its `parts` does not hold the class.

    With many parts that nears the tag's share. The background's score would then sink to 0, and take the gradient with
    it before the class is found, so the parts count only up to a few.
    """
    return shares * np.float32(1 - 1 / min(parts, FEW_PARTS))


def choose_witnesses(scores: np.ndarray, is_tagged: np.ndarray) -> np.ndarray:
    """`[clips,C]`: which of a recording's clips hold its tags, given their `scores[clips,C]` and `is_tagged[C]`."""
    is_best = np.arange(len(scores))[:, None] == scores.argmax(0)
    return (is_best | (scores >= SURE)) & is_tagged
