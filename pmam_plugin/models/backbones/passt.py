"""PaSST (Koutini et al., Interspeech 2022), from hear21passt."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.models.backbones.vit import BlockStack
from pmam_plugin.models.checkpoints import read_checkpoint
from pmam_plugin.models.front_ends import PasstMel

ARCHITECTURE = "passt_s_swa_p16_128_ap476"
CLASS_TOKENS, PATCH, STRIDE = 2, 16, 10


class Passt(BlockStack):
    """hear21passt's network under our own block loop, which keeps the patches and uses fused attention."""

    width, heads = 768, 12
    frequency_patches = 12
    max_seconds = 10.0

    def __init__(self, frame_block: int = 10) -> None:
        super().__init__(frame_block=frame_block)
        if frame_block not in range(1, 13):
            raise InputError(f"PaSST's frame_block is from 1 to 12, not {frame_block}.")
        self.frame_block = frame_block
        self.front_end = PasstMel()
        self.net = _library().PaSST(stride=STRIDE, distilled=True)
        del self.net.head, self.net.head_dist  # AudioSet's classifiers

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        state = read_checkpoint(weights) if weights else _download_checkpoint()
        backbone = cls(**options)
        try:
            backbone.net.load_state_dict({name: value for name, value in state.items() if not name.startswith("head")})
        except (RuntimeError, AttributeError) as error:
            raise InputError(f"{weights}: not a state dict of {ARCHITECTURE}: {str(error)[:300]}") from error
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.net.blocks)

    def resume(self, tokens: Tensor, block: int, mel: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.run(tokens, block, self.frame_block)
        return self._outputs(tokens, self.run(tokens, self.frame_block, None), mel)

    @compilable
    def _outputs(self, tokens: Tensor, last: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        return self.arrange(tokens, mel), self._grid(self.net.norm(last)).contiguous()

    @compilable
    def tokens(self, mel: Tensor) -> Tensor:
        net, convolution = self.net, self.net.patch_embed.proj
        # As a matrix product: cuDNN pads the one input channel to eight.
        squares = mel.mT.unfold(1, PATCH, STRIDE).unfold(2, PATCH, STRIDE).flatten(3)
        patches = F.linear(squares, convolution.weight.flatten(1), convolution.bias)  # [B,12,S,D]
        places = net.time_new_pos_embed[..., : patches.shape[2]] + net.freq_new_pos_embed
        class_tokens = torch.cat([net.cls_token, net.dist_token], 1) + net.new_pos_embed
        return torch.cat(
            [class_tokens.expand(len(mel), -1, -1), (patches + places.movedim(1, 3).contiguous()).flatten(1, 2)], 1
        )

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        grid = self._grid(tokens)
        return torch.cat([grid, grid[:, -1:]], 1)  # 99 steps become 100, one for each 0.1 s

    def _grid(self, tokens: Tensor) -> Tensor:
        return tokens[:, CLASS_TOKENS:].unflatten(1, (self.frequency_patches, -1)).transpose(1, 2)


def _library() -> Any:
    """Imported on demand, as it brings timm and torchvision."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        from hear21passt.models import passt
    return passt


def _download_checkpoint() -> dict[str, Tensor]:
    url = _library().default_cfgs[ARCHITECTURE]["url"]
    try:
        return torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(
            f"Cannot download PaSST's weights ({error}). Get {url} and pass model.backbone.weights=FILE."
        ) from error
