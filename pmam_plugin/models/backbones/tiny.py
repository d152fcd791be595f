"""A backbone with no pretrained weights, for the demo and for quick trials."""

from collections.abc import Sequence

from torch import Tensor, nn

from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.front_ends import WhisperMel


class Tiny(Backbone):
    """A strided convolution and a few residual MLPs, trained from scratch."""

    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__(width=width, layers=layers)
        self.width = width
        self.front_end = WhisperMel(40)
        self.stem = nn.Conv1d(self.front_end.bands, width, kernel_size=8, stride=4, padding=2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(layers)
        )

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def forward(self, mel: Tensor) -> Tensor:
        frames = self.stem(mel.mT).mT
        for block in self.blocks:
            frames = frames + block(frames)
        return frames
