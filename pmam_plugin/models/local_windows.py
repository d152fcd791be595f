"""Local windows (Cai et al., Interspeech 2024): the backbone also runs on each short stretch of a clip."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from pmam_plugin.audio.frames import FrameGrid, window_starts
from pmam_plugin.config.model import LocalWindowSettings
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.pooling import resample_time

# Windows of all clips that go through the backbone at a time. More would fall out of a CPU's cache.
CPU_ROWS, GPU_ROWS = 8, 256


def window_spans(grid: FrameGrid, settings: LocalWindowSettings, step: float) -> list[range]:
    """The frames of each window, for a `step` in seconds."""
    length = min(grid.frames_in(settings.length), grid.frames)
    hop = max(grid.frames_in(step), 1)
    if settings.layout == "flush":
        return [range(start, start + length) for start in window_starts(grid.frames, length, hop)]
    return [range(start, min(start + length, grid.frames)) for start in range(0, grid.frames - length + hop, hop)]


def average_over_windows(
    backbone: Backbone,
    pool: Callable[[Tensor], Tensor],
    mel: Tensor,
    grid: FrameGrid,
    settings: LocalWindowSettings,
    step: float,
) -> Tensor:
    """Features `[B,T,D]`: for each frame, the mean of the windows that reach it, or zero if none does.

    `pool` takes the backbone's output to `[B,S,D]`.
    """
    mel_frames_a_frame = mel.shape[1] // grid.frames
    windows_at_a_time = max((CPU_ROWS if mel.is_cpu else GPU_ROWS) // len(mel), 1)
    sums = mel.new_zeros(len(mel), grid.frames, backbone.width)
    counts = mel.new_zeros(grid.frames, 1)
    for spans in _batches(window_spans(grid, settings, step), windows_at_a_time):
        windows = torch.stack([mel[:, s.start * mel_frames_a_frame : s.stop * mel_frames_a_frame] for s in spans])
        if settings.layout == "flush":
            features = backbone(windows.flatten(0, 1))
            length = len(spans[0])
        else:
            features = backbone.window_features(windows)
            length = backbone.mel_frames_covered(windows.shape[2]) // mel_frames_a_frame
        frames = resample_time(pool(features), length).unflatten(0, windows.shape[:2])
        for span, window_frames in zip(spans, frames, strict=True):
            sums[:, span.start : span.start + length] += window_frames
            counts[span.start : span.start + length] += 1
    return sums / counts.clamp_min(1)


def _batches(spans: list[range], size: int) -> list[list[range]]:
    """Runs of at most `size` windows of one length."""
    runs = [list(run) for _, run in itertools.groupby(spans, len)]
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]
