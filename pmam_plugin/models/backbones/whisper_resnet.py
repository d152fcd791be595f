"""Whisper beside an ImageNet ResNet-18 (He et al., 2016), which reads the same mel as a picture."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pmam_plugin.models.backbones.hub import load_timm_weights
from pmam_plugin.models.backbones.whisper import Whisper
from pmam_plugin.models.pooling import resample_time

RESNET = "timm/resnet18.a1_in1k"
BANDS = {2: 2, 3: 1}  # the stages that are used, and how many frequency bands each is averaged to
CONTRAST = 3.7  # gives Whisper's mel about the spread of a normalised photograph


class WhisperResnet(Whisper):
    """Whisper has the timing and the voices, and the ResNet has the texture of machines."""

    allows_cuda_graph = True  # timm's ResNet does the same at every step

    def __init__(
        self,
        layers: int = 4,
        width: int = 384,
        heads: int = 6,
        mlp: int = 1536,
        bands: int = 80,
        resnet_weights: str = RESNET,  # only `pretrained` reads it, and a saved model does not keep it
    ) -> None:
        import timm

        super().__init__(layers, width, heads, mlp, bands)
        resnet: Any = timm.create_model("resnet18", in_chans=1, features_only=True, out_indices=tuple(BANDS))
        self.resnet = resnet.to(memory_format=torch.channels_last)
        self.width += sum(resnet.feature_info.channels(stage) * count for stage, count in BANDS.items())

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        backbone = super().pretrained(weights, **options)
        name = options.get("resnet_weights", RESNET)
        load_timm_weights(backbone.resnet, name, setting="model.backbone.options.resnet_weights")
        return backbone

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        picture = (mel - mel.mean((1, 2), keepdim=True)).mT[:, None] * CONTRAST
        stages = (
            F.adaptive_avg_pool2d(maps, (bands, maps.shape[3])).flatten(1, 2).mT
            for maps, bands in zip(self.resnet(picture), BANDS.values(), strict=True)
        )
        return torch.cat([tokens, *(resample_time(frames, tokens.shape[1]) for frames in stages)], 2)
