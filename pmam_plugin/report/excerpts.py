"""Each prototype's clearest moments, to listen to."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch.nn.functional as F

from pmam_plugin.data.clip_arrays import read_rows
from pmam_plugin.data.clips import Clips
from pmam_plugin.report.pages import data_address

EXCERPTS, SECONDS, RATE = 3, 1.0, 16_000
SEARCHED_CLIPS = 2000


class Excerpt(NamedTuple):
    name: str
    start: float
    sound: str


def find_excerpts(clips: Clips, pseudo_folder: Path) -> list[list[Excerpt]]:
    """For each prototype, the seconds that it holds most of, from different recordings."""
    positions = np.unique(np.linspace(0, len(clips) - 1, SEARCHED_CLIPS).astype(int))
    length = min(clips.grid.frames_in(SECONDS), clips.grid.frames)
    best = [
        F.avg_pool1d(read_rows(pseudo_folder, "pseudo", group.tolist()).mT, length, max(length // 10, 1)).max(2)
        for group in np.array_split(positions, -(-len(positions) // 64))
    ]
    strengths, places = (np.concatenate(parts) for parts in zip(*best, strict=True))
    found = []
    for prototype in range(strengths.shape[1]):
        chosen: dict[Path, Excerpt] = {}
        for row in np.argsort(-strengths[:, prototype], kind="stable"):
            if len(chosen) == EXCERPTS or not strengths[row, prototype]:
                break
            clip = clips.clips[positions[row]]
            if clip.recording.path not in chosen:
                frame = clip.start + int(places[row, prototype]) * max(length // 10, 1)
                chosen[clip.recording.path] = _excerpt(clips, clip.recording.path, frame, length)
        found.append(list(chosen.values()))
    return found


def _excerpt(clips: Clips, path: Path, frame: int, frames: int) -> Excerpt:
    hop, rate = clips.grid.hop, clips.grid.sample_rate
    audio, buffer = soxr.resample(clips.audio[path].read(frame * hop, (frame + frames) * hop), rate, RATE), io.BytesIO()
    soundfile.write(buffer, audio * 0.7 / np.abs(audio).max(initial=1e-9), RATE, format="MP3")
    return Excerpt(path.name, frame * hop / rate, data_address("audio/mpeg", buffer.getvalue()))
