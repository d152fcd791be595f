"""ATST-Frame (Li, Shao and Li, arXiv 2306.04186), with the weights that PretrainedSED publishes."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import layers_to_keep
from pmam_plugin.models.backbones.vit import Block, BlockStack
from pmam_plugin.models.convert.pretrained_sed import read_published, under
from pmam_plugin.models.front_ends import AtstMel

USUAL_WEIGHTS = "ATST-F_strong_1"
WIDTH, HEADS, BLOCKS, EPSILON = 768, 12, 12, 1e-6
PATCH_FRAMES, STEPS = 4, 250


class Atst(BlockStack):
    """One token for each 40 ms of all bands. The frames are the normalised output of the first `layers` blocks."""

    width = WIDTH
    max_seconds = 10.0

    def __init__(self, layers: int = BLOCKS) -> None:
        super().__init__(layers=layers)
        self.frame_block = layers
        self.front_end = AtstMel()
        self.patches = nn.Linear(self.front_end.bands * PATCH_FRAMES, WIDTH)
        self.positions = nn.Parameter(torch.zeros(STEPS, WIDTH))
        self.blocks = nn.ModuleList(Block(WIDTH, HEADS, 4 * WIDTH, EPSILON, qkv_bias=False) for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH, EPSILON)

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        name = weights or USUAL_WEIGHTS
        layers = layers_to_keep(name, options, BLOCKS)
        checkpoint = read_published(name, "ATST-F")
        backbone = cls(layers)
        try:
            state = under("model.atst.", checkpoint)
            backbone.positions.data.copy_(state["pos_embed"][0, 1:])  # the first is for a class token
            backbone.patches.load_state_dict(under("patch_embed.patch_embed.", state))
            for number, block in enumerate(backbone.blocks):
                block.load_state_dict(under(f"blocks.{number}.", state))
            backbone.norm.load_state_dict(under("norm_frame.", state))
        except (KeyError, AttributeError, RuntimeError) as error:
            raise InputError(f"{name}: not one of PretrainedSED's ATST-F checkpoints ({error!r:.300})") from error
        return backbone

    def final_norm(self) -> nn.Module:
        return self.norm

    def tokens(self, mel: Tensor) -> Tensor:
        patches = mel.unfold(1, PATCH_FRAMES, PATCH_FRAMES).flatten(2)
        return self.patches(patches) + self.positions[: patches.shape[1]]

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        return self.norm(tokens)
