"""PaSST (Koutini et al., Interspeech 2022), from hear21passt."""

import pickle
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.backbones.vit import run_blocks
from pmam_plugin.models.front_ends import PasstMel

ARCHITECTURE = "passt_s_swa_p16_128_ap476"
CLASS_TOKENS, HEADS = 2, 12


class Passt(Backbone):
    """hear21passt's network under our own block loop, which keeps the patches and uses fused attention."""

    width = 768
    frequency_patches = 12
    max_seconds = 10.0

    def __init__(self, frame_block: int = 10) -> None:
        super().__init__(frame_block=frame_block)
        if frame_block not in range(1, 13):
            raise InputError(f"PaSST's frame_block is from 1 to 12, not {frame_block}.")
        self.frame_block = frame_block
        self.front_end = PasstMel()
        self.net = _library().PaSST(stride=10, distilled=True)
        del self.net.head, self.net.head_dist  # AudioSet's classifiers

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        state = _read_checkpoint(weights) if weights else _download_checkpoint()
        backbone = cls(**options)
        try:
            backbone.net.load_state_dict({name: value for name, value in state.items() if not name.startswith("head")})
        except (RuntimeError, AttributeError) as error:
            raise InputError(f"{weights}: not a state dict of {ARCHITECTURE}: {str(error)[:300]}") from error
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.net.blocks)

    def forward(self, mel: Tensor) -> Tensor:
        return self._patch_grid(self._frame_tokens(mel))

    def frames_and_tagging_input(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self._frame_tokens(mel)
        last = self.net.norm(run_blocks(self.net.blocks[self.frame_block :], tokens, HEADS))
        return self._patch_grid(tokens), self._patch_grid(last)[:, :-1]

    def _frame_tokens(self, mel: Tensor) -> Tensor:
        net = self.net
        patches = net.patch_embed.proj(mel.mT[:, None])  # [B,D,12,S]
        patches = patches + net.time_new_pos_embed[..., : patches.shape[-1]] + net.freq_new_pos_embed
        class_tokens = torch.cat([net.cls_token, net.dist_token], 1) + net.new_pos_embed
        tokens = torch.cat([class_tokens.expand(len(mel), -1, -1), patches.flatten(2).mT], 1)
        return run_blocks(net.blocks[: self.frame_block], tokens, HEADS)

    def _patch_grid(self, tokens: Tensor) -> Tensor:
        grid = tokens[:, CLASS_TOKENS:].unflatten(1, (self.frequency_patches, -1)).transpose(1, 2)
        return torch.cat([grid, grid[:, -1:]], 1)  # 99 steps become 100, one for each 0.1 s


def _library() -> Any:
    """Imported on demand, as it brings timm and torchvision."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        from hear21passt.models import passt
    return passt


def _read_checkpoint(path: str) -> dict[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: cannot read the PaSST weights ({error.strerror}).") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{path}: damaged, or not a PyTorch file that holds only weights.") from error


def _download_checkpoint() -> dict[str, Tensor]:
    url = _library().default_cfgs[ARCHITECTURE]["url"]
    try:
        return torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(
            f"Cannot download PaSST's weights ({error}). Get {url} and pass model.backbone.weights=FILE."
        ) from error
