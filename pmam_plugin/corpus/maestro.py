"""Facts about MAESTRO Real (Martin-Morato and Mesaros, 2023) as DCASE 2024 Task 4 uses it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pmam_plugin.errors import InputError

CLASSES = (
    "cutlery and dishes", "furniture dragging", "people talking", "children voices", "coffee machine", "footsteps",
    "large_vehicle", "car", "brakes_squeaking", "cash register beeping", "announcement", "shopping cart",
    "metro leaving", "metro approaching", "door opens/closes", "wind_blowing", "birds_singing",
)  # fmt: skip
SCORED_CLASSES = (
    "birds_singing", "brakes_squeaking", "car", "children voices", "cutlery and dishes", "footsteps",
    "large_vehicle", "metro approaching", "metro leaving", "people talking", "wind_blowing",
)  # fmt: skip
ALIASES = {
    "people talking": "Speech",
    "children voices": "Speech",
    "announcement": "Speech",
    "cutlery and dishes": "Dishes",
}
ANNOTATED_CLASSES = frozenset({*CLASSES, *ALIASES.values(), "Dog"})  # the baseline counts dogs as absent
# The baseline's, so that both hold out the same recordings.
TRAINING_SHARE = 0.9
SPLIT_SEED = 42


class ChunkPlace(NamedTuple):
    """The recording that a chunk is cut from, and its onset and offset there in seconds."""

    recording: str
    onset: float
    offset: float


def locate_chunk(clip: str) -> ChunkPlace:
    """What a chunk's clip ID says."""
    parts = re.fullmatch(r"(.+)-(\d+)-(\d+)", clip)
    if not parts:
        raise InputError(f"{clip}: a MAESTRO chunk is named RECORDING-ONSET-OFFSET, in hundredths of a second.")
    return ChunkPlace(parts[1], int(parts[2]) / 100, int(parts[3]) / 100)


def held_out_recordings(clips: Iterable[str]) -> set[str]:
    """A tenth of each scene's recordings. Chunks overlap, so a split by chunk would leak."""
    scenes: dict[str, list[str]] = {}
    for recording in dict.fromkeys(locate_chunk(clip).recording for clip in clips):
        scenes.setdefault(recording.rpartition("_")[0], []).append(recording)
    random = np.random.RandomState(SPLIT_SEED)
    held_out: set[str] = set()
    for _, recordings in sorted(scenes.items()):
        random.shuffle(recordings)
        held_out.update(recordings[max(int(TRAINING_SHARE * len(recordings)), 1) :])
    return held_out
