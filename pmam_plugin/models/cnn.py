"""The convolutional branch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pmam_plugin.config.settings import CnnSettings
from pmam_plugin.errors import InputError
from pmam_plugin.registry import Registry


class ContextGating(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.gate(maps).sigmoid()


class BaselineCnn(nn.Module):
    """The DCASE baseline's stack of 3x3 convolutions: `mel[B,M,bands]` to `[B,M',width]`."""

    def __init__(self, bands: int, settings: CnnSettings) -> None:
        super().__init__()
        self.width = settings.channels[-1] * (bands // math.prod(across for _, across in settings.pooling))
        if not self.width:
            raise InputError(f"model.cnn.pooling leaves none of the front end's {bands} bands.")
        self.layers = nn.Sequential()
        for inputs, outputs, pooling in zip([1, *settings.channels], settings.channels, settings.pooling, strict=False):
            layer = nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.BatchNorm2d(outputs, eps=1e-3),
                ContextGating(outputs) if settings.activation == "context_gating" else nn.ReLU(inplace=True),
                nn.Dropout(settings.dropout),
                nn.AvgPool2d(pooling),
            )
            self.layers.append(layer)

    def forward(self, mel: Tensor) -> Tensor:
        maps = mel[:, None].to(memory_format=torch.channels_last)
        return self.layers(maps).permute(0, 2, 3, 1).flatten(2)


CNNS: Registry[Callable[[int, CnnSettings], nn.Module]] = Registry("cnns", baseline=BaselineCnn)
