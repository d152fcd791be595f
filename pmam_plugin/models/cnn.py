"""The convolutional branch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pmam_plugin.config.model import CnnSettings
from pmam_plugin.errors import InputError
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.dropout import Dropout
from pmam_plugin.models.ffd import DynamicFilter
from pmam_plugin.registry import Registry


class ContextGating(nn.Module):
    """Each channel is gated by a projection of all of them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.gate(maps).sigmoid()


class Glu(ContextGating):
    """The baseline's variant, where the input gates its own projection."""

    def forward(self, maps: Tensor) -> Tensor:
        return self.gate(maps) * maps.sigmoid()


ACTIVATIONS: dict[str, Callable[[int], nn.Module]] = {
    "context_gating": ContextGating,
    "glu": Glu,
    "relu": lambda _: nn.ReLU(inplace=True),
}


class BaselineCnn(nn.Module):
    """The DCASE baseline's stack of 3x3 convolutions: `mel[B,frames,bands]` to `[B,fewer frames,width]`."""

    def __init__(self, frames: int, bands: int, settings: CnnSettings) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs, pooling in zip([1, *settings.channels], settings.channels, settings.pooling, strict=False):
            if frames < pooling[0] or bands < pooling[1]:
                raise InputError("model.cnn.pooling leaves nothing of the spectrogram.")
            layer = nn.Sequential(
                self.convolution(inputs, outputs, frames),
                nn.BatchNorm2d(outputs, eps=1e-3, momentum=settings.momentum),
                ACTIVATIONS[settings.activation](outputs),
                Dropout(settings.dropout),
                nn.AvgPool2d(pooling),
            )
            self.layers.append(layer)
            frames //= pooling[0]
            bands //= pooling[1]
        self.width = settings.channels[-1] * bands

    def convolution(self, inputs: int, outputs: int, frames: int) -> nn.Module:
        """One layer's convolution, for maps that are `frames` long."""
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    @compilable
    def forward(self, mel: Tensor) -> Tensor:
        return self._frames(mel)

    def _frames(self, mel: Tensor) -> Tensor:
        maps = mel[:, None].to(memory_format=torch.channels_last)
        return self.layers(maps).permute(0, 2, 3, 1).flatten(2)


class FfdCnn(BaselineCnn):
    """Every layer but the first has a full-frequency dynamic convolution."""

    def convolution(self, inputs: int, outputs: int, frames: int) -> nn.Module:
        plain = super().convolution(inputs, outputs, frames)
        if not self.layers:
            return plain
        return nn.Sequential(plain, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), DynamicFilter(outputs, frames))

    def forward(self, mel: Tensor) -> Tensor:
        """Not compilable: compiled by torch 2.11, the dynamic filter passes on no gradient."""
        return self._frames(mel)


CNNS: Registry[type[BaselineCnn]] = Registry("cnns", baseline=BaselineCnn, ffd=FfdCnn)
