"""Moments to listen to: each prototype's clearest, and a detector's mistakes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.corpus.corpus import Recording
from pmam_plugin.data.clip_arrays import ClipArrays
from pmam_plugin.data.clips import Clips
from pmam_plugin.report import figures
from pmam_plugin.report.listening import playable, playback_speed
from pmam_plugin.report.pages import data_address

EXCERPTS = 3  # of each prototype
SEARCHED_CLIPS, CLIPS_AT_A_TIME = 2000, 64
# Seconds, as they are played.
EXCERPT_LENGTH = 1.0
MISTAKE_CONTEXT, LONGEST_MISTAKE = 0.4, 6.0


class Excerpt(NamedTuple):
    """A sound in the page, and where it is from."""

    name: str
    start: float
    sound: str


class ShownMistake(NamedTuple):
    """One of an assessment's mistakes, with its sound and its spectrogram."""

    facts: Mapping[str, Any]
    sound: str
    picture: str


def find_excerpts(clips: Clips, pseudo_labels: ClipArrays) -> list[list[Excerpt]]:
    """For each prototype, the seconds that it holds most of, from different recordings."""
    grid = clips.grid
    positions = np.unique(np.linspace(0, len(clips) - 1, SEARCHED_CLIPS).astype(int))
    length = int(np.clip(grid.frames_in(EXCERPT_LENGTH * playback_speed(grid.sample_rate)), 1, grid.frames))
    step = max(length // 10, 1)
    best = [
        F.avg_pool1d(pseudo_labels.read(group.tolist()).float().mT, length, step).max(2)
        for group in np.array_split(positions, math.ceil(len(positions) / CLIPS_AT_A_TIME))
    ]
    strengths = np.concatenate([found.values for found in best])
    starts = np.concatenate([found.indices for found in best]) * step
    excerpts = []
    for prototype in range(strengths.shape[1]):
        chosen: dict[Path, Excerpt] = {}
        for row in np.argsort(-strengths[:, prototype], kind="stable"):
            if len(chosen) == EXCERPTS or not strengths[row, prototype]:
                break
            clip = clips.clips[positions[row]]
            if clip.recording.path not in chosen:
                first = clip.start + int(starts[row, prototype])
                chosen[clip.recording.path] = _excerpt(clips, clip.recording, first, length)
        excerpts.append(list(chosen.values()))
    return excerpts


def _excerpt(clips: Clips, recording: Recording, first: int, frames: int) -> Excerpt:
    hop, sample_rate = clips.grid.hop, clips.grid.sample_rate
    audio = clips.audio[recording.path].read(first * hop, (first + frames) * hop)
    return Excerpt(recording.path.name, clips.seconds_in_file(recording, first), playable(audio, sample_rate))


def show_mistake(
    mistake: Mapping[str, Any], recording: Recording, audio: CachedAudio, sample_rate: int
) -> ShownMistake:
    """The mistake with a little of the recording on either side. Of a long one, only the beginning."""
    speed = playback_speed(sample_rate)
    start = max(mistake["onset"] - MISTAKE_CONTEXT * speed, 0)
    stop = min(mistake["offset"] + MISTAKE_CONTEXT * speed, start + LONGEST_MISTAKE * speed)
    samples = audio.read(min(round(start * sample_rate), audio.samples - 1), round(stop * sample_rate))
    marked = (np.array([mistake["onset"], mistake["offset"]]) - start) * sample_rate / len(samples)
    picture = data_address("image/jpeg", figures.thumbnail(samples, marked.tolist()))
    onset = recording.time_in_file(mistake["onset"])
    in_file = {"onset": onset, "offset": onset + mistake["offset"] - mistake["onset"]}
    return ShownMistake({**mistake, **in_file}, playable(samples, sample_rate), picture)
