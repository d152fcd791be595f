"""An ordinary torch dataset of waveforms, as unlabelled clips."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import clip_starts
from pmam_plugin.errors import InputError
from pmam_plugin.terminal import progress


class WaveformClips(Dataset[Batch]):
    """Long waveforms are cut into clips, and short ones are padded.

    Each is read once and kept in `file`, as pseudo labels would not fit a dataset that crops or augments at random.
    """

    def __init__(self, waveforms: Dataset[Any], sample_rate: int, grid: FrameGrid, file: Path) -> None:
        self.grid = grid
        self.file = file
        self.spans: list[tuple[int, int]] = []  # each clip's first byte, and its samples
        with file.open("wb") as store:
            for number, item in enumerate(progress(DataLoader(waveforms, batch_size=None), "reading waveforms")):
                audio = _waveform(item, number).numpy()
                if sample_rate != grid.sample_rate:
                    audio = soxr.resample(audio, sample_rate, grid.sample_rate)
                for start in clip_starts(grid.frames_covering(len(audio)), grid.frames):
                    clip = audio[start * grid.hop :][: grid.samples]
                    self.spans.append((store.tell(), len(clip)))
                    store.write(clip.tobytes())
        if not self.spans:
            raise InputError("The dataset holds no waveforms.")

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        spans = (self.spans[position] for position in positions)
        padded = [self.grid.pad(np.fromfile(self.file, np.float32, samples, offset=start)) for start, samples in spans]
        audio, valid = (torch.from_numpy(np.stack(rows)) for rows in zip(*padded, strict=True))
        no_classes = torch.zeros(len(positions), 0)
        none = torch.zeros(len(positions), dtype=torch.bool)
        return Batch(audio, valid, torch.zeros(*valid.shape, 0), no_classes, no_classes.bool(), none, none)


def _waveform(item: object, number: int) -> Tensor:
    """`[N]`, from an item that is a waveform or begins with one."""
    audio = item[0] if isinstance(item, tuple | list) and item else item
    if not isinstance(audio, Tensor):
        raise InputError(
            f"Item {number} of the dataset holds a {type(audio).__name__}. It must be a tensor or an array of samples, "
            "or a tuple that begins with one."
        )
    if audio.shape not in ((audio.numel(),), (1, audio.numel())) or not audio.numel():
        raise InputError(
            f"Item {number} of the dataset has the shape {list(audio.shape)}. A waveform is mono and not empty: "
            "[samples] or [1, samples]."
        )
    if not (audio.is_floating_point() and audio.isfinite().all()):
        raise InputError(f"Item {number} of the dataset must hold finite floating-point samples, from about -1 to 1.")
    return audio.detach().flatten().float().cpu()
