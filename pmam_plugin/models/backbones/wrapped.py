"""Any module that maps a mel to frames, as a backbone."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.front_ends import FrontEnd

SHAPES = (
    "It must map a mel [clips, time, bands] to one tensor [clips, steps, width], or with as_image=True, "
    "[clips, 1, time, bands] to [clips, channels, steps, fewer bands]."
)


class Wrapped(Backbone):
    """The arguments are those of `PmamTrunk.around`."""

    min_seconds = 0.0

    def __init__(self, module: nn.Module, front_end: FrontEnd, clip_seconds: float, as_image: bool) -> None:
        nn.Module.__init__(self)  # `Backbone` would keep the options that rebuild it, and there are none
        self.module = module
        self.front_end = front_end
        self.as_image = as_image
        self.mel_frames = round(clip_seconds * front_end.sample_rate) // front_end.hop
        self.width = copy.deepcopy(self).cpu().eval()._measure_width()

    @property
    def options(self) -> dict[str, Any]:  # type: ignore[override]
        raise InputError(
            "A saved model could not rebuild your module. Keep the state_dict(), or make it a Backbone with a name."
        )

    def forward(self, mel: Tensor) -> Tensor:
        mel = self.front_end.scaled(mel[:, : self.mel_frames])
        frames = self.module(mel[:, None] if self.as_image else mel)
        if not isinstance(frames, Tensor) or frames.ndim != (4 if self.as_image else 3) or len(frames) != len(mel):
            given = list(frames.shape) if isinstance(frames, Tensor) else f"a {type(frames).__name__}"
            raise InputError(f"{type(self.module).__name__} gives {given} for {len(mel)} clips. {SHAPES}")
        return frames.transpose(1, 2).flatten(2) if self.as_image else frames

    @torch.no_grad()
    def _measure_width(self) -> int:
        name = type(self.module).__name__
        mel = torch.zeros(2, self.mel_frames, self.front_end.bands)
        try:
            width = self(mel).shape[2]
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{name} fails on a mel of {self.front_end.bands} bands: {error}\n{SHAPES}") from error
        with suppress(RuntimeError, ValueError, AssertionError):  # a module may take only one length
            if self(mel[:, : self.mel_frames // 2]).shape[2] != width:
                raise InputError(f"{name} gives frames whose width changes with the length of the clip. {SHAPES}")
        return width
