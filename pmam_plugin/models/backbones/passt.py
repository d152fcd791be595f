"""PaSST (Koutini et al., Interspeech 2022), with hear21passt's weights."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.models.backbones.base import BackboneOutput
from pmam_plugin.models.backbones.vit import Block, BlockStack
from pmam_plugin.models.convert.checkpoints import download_checkpoint, read_checkpoint
from pmam_plugin.models.front_ends import PasstMel

ARCHITECTURE = "passt_s_swa_p16_128_ap476"
WIDTH, HEADS, BLOCKS, EPSILON = 768, 12, 12, 1e-6
CLASS_TOKENS, PATCH, STRIDE = 2, 16, 10
FREQUENCY_PATCHES, TIME_PATCHES = 12, 99


class _Layers(nn.Module):
    """PaSST's weights, under hear21passt's names and without AudioSet's classifiers."""

    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.dist_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.new_pos_embed = nn.Parameter(torch.zeros(1, CLASS_TOKENS, WIDTH))
        self.freq_new_pos_embed = nn.Parameter(torch.zeros(1, WIDTH, FREQUENCY_PATCHES, 1))
        self.time_new_pos_embed = nn.Parameter(torch.zeros(1, WIDTH, 1, TIME_PATCHES))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(1, WIDTH, PATCH, STRIDE)})
        self.blocks = nn.ModuleList(Block(WIDTH, HEADS, 4 * WIDTH, EPSILON) for _ in range(BLOCKS))
        self.norm = nn.LayerNorm(WIDTH, EPSILON)


class Passt(BlockStack):
    """The patches after `frame_block` blocks. The tagging branch gets those after the last block and its norm."""

    width = WIDTH
    frequency_patches = FREQUENCY_PATCHES
    max_seconds = 10.0
    revision = 1  # its last norm learns with its top blocks

    def __init__(self, frame_block: int = 10) -> None:
        super().__init__(frame_block=frame_block)
        if frame_block not in range(1, BLOCKS + 1):
            raise InputError(f"PaSST's frame_block is from 1 to {BLOCKS}, not {frame_block}.")
        self.frame_block = frame_block
        self.front_end = PasstMel()
        self.net = _Layers()

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        state = read_checkpoint(weights) if weights else download_checkpoint(_published_url())
        backbone = cls(**options)
        try:
            backbone.net.load_state_dict({name: value for name, value in state.items() if not name.startswith("head")})
        except (RuntimeError, AttributeError) as error:
            raise InputError(f"{weights}: not a state dict of {ARCHITECTURE}: {str(error)[:300]}") from error
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.net.blocks)

    def final_norm(self) -> nn.Module:
        return self.net.norm

    def tokens(self, mel: Tensor) -> Tensor:
        return self._tokens(mel, self.net.time_new_pos_embed[..., : _time_patches(mel.shape[1])])

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        grid = self._grid(tokens)
        return torch.cat([grid, grid[:, -1:]], 1)  # 99 steps become 100, one for each 0.1 s

    def resume(self, tokens: Tensor, block: int, mel: Tensor) -> BackboneOutput:
        tokens = self.run_blocks(tokens, block, self.frame_block)
        last = self.run_blocks(tokens, self.frame_block, None)
        return BackboneOutput(*self._outputs(tokens, last, mel))

    def window_features(self, windows: Tensor) -> Tensor:
        """In training, each window takes its time embeddings from a random offset. The last step is not repeated."""
        count, clips, mel_frames, _ = windows.shape
        steps = _time_patches(mel_frames)
        times = torch.arange(steps, device=windows.device).expand(count, steps)
        if self.training:
            times = times + torch.randint(TIME_PATCHES - steps + 1, (count, 1), device=windows.device)
        time_embeddings = self.net.time_new_pos_embed[0, :, 0][:, times].transpose(0, 1)[:, :, None]  # [W,D,1,S]
        tokens = self._tokens(windows.flatten(0, 1), time_embeddings.repeat_interleave(clips, 0))
        return self._grid(self.run_blocks(tokens, 0, self.frame_block))

    def mel_frames_covered(self, mel_frames: int) -> int:
        return STRIDE * _time_patches(mel_frames)

    @compilable
    def _tokens(self, mel: Tensor, time_embeddings: Tensor) -> Tensor:
        net = self.net
        convolution: Any = net.patch_embed["proj"]
        # As a matrix product: cuDNN pads the one input channel to eight.
        squares = mel.mT.unfold(1, PATCH, STRIDE).unfold(2, PATCH, STRIDE).flatten(3)
        patches = F.linear(squares, convolution.weight.flatten(1), convolution.bias)  # [B,12,S,D]
        positions = (time_embeddings + net.freq_new_pos_embed).movedim(1, 3).contiguous()
        class_tokens = torch.cat([net.cls_token, net.dist_token], 1) + net.new_pos_embed
        return torch.cat([class_tokens.expand(len(mel), -1, -1), (patches + positions).flatten(1, 2)], 1)

    @compilable
    def _outputs(self, tokens: Tensor, last: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        return self.arrange(tokens, mel), self._grid(self.net.norm(last)).contiguous()

    def _grid(self, tokens: Tensor) -> Tensor:
        return tokens[:, CLASS_TOKENS:].unflatten(1, (self.frequency_patches, -1)).transpose(1, 2)


def _time_patches(mel_frames: int) -> int:
    return (mel_frames - PATCH) // STRIDE + 1


def _published_url() -> str:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        from hear21passt.models import passt  # on demand, as it brings timm and torchvision
    return passt.default_cfgs[ARCHITECTURE]["url"]
