"""Block masking of latent frames, and the network that predicts what is masked."""

import torch
from torch import Tensor, nn

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import ContextSettings
from pmam_plugin.config.settings import MaskSettings, PretrainSettings
from pmam_plugin.models.context import TransformerXl


class BlockMask(nn.Module):
    """Hides whole blocks of frames behind a learned token. `grid` turns a block's seconds into frames."""

    def __init__(self, width: int, grid: FrameGrid, settings: MaskSettings) -> None:
        super().__init__()
        self.settings = settings
        self.block = max(grid.frames_in(settings.block), 1)
        self.token = nn.Parameter(torch.randn(width) * 0.02, requires_grad=settings.ratio > 0)

    def draw(self, valid: Tensor) -> Tensor:
        """The frames `[B,T]` to predict: the same share of each clip's own blocks, or all of them at ratio 0."""
        if not self.settings.ratio:
            return valid
        usable = nn.functional.max_pool1d(valid.float(), self.block, ceil_mode=True) > 0
        order = torch.rand(usable.shape, device=valid.device).masked_fill(~usable, 2).argsort(1).argsort(1)
        chosen = order < (usable.sum(1, keepdim=True) * self.settings.ratio).round().clamp_min(1)
        return chosen.repeat_interleave(self.block, 1)[:, : valid.shape[1]] & valid

    def forward(self, frames: Tensor, masked: Tensor, valid: Tensor) -> Tensor:
        """The context network's input: `frames[B,T,D]` with the `masked` ones replaced."""
        if not self.settings.ratio:
            return frames
        replacement = self.token.to(frames.dtype).expand_as(frames)
        chance = torch.rand(valid.shape, device=valid.device)
        if self.settings.random_share:
            donors = torch.multinomial(valid.flatten().float(), valid.numel(), replacement=True)
            swapped = chance < self.settings.random_share
            replacement = torch.where(swapped[..., None], frames.flatten(0, 1)[donors].view_as(frames), replacement)
        hidden = masked & (chance < 1 - self.settings.kept_share)
        return torch.where(hidden[..., None], replacement, frames)


class MaskedContextNetwork(nn.Module):
    """The mask, the context network and the predictor (section II of the paper). Its output is equation 3's c.

    Args:
        width: The width of the latent frames.
        grid: The clips' frames.
        target_width: The width of the prototypes' means.
        settings: Its `mask` and `predictor_layers` are read. By default they are the paper's (section IV-A).
        context: A module of `(frames, valid)`. By default three Transformer blocks with relative positions.
    """

    def __init__(
        self,
        width: int,
        grid: FrameGrid,
        target_width: int,
        settings: PretrainSettings | None = None,
        context: nn.Module | None = None,
    ) -> None:
        super().__init__()
        settings = settings or PretrainSettings()
        self.mask = BlockMask(width, grid, settings.mask)
        self.context = TransformerXl(width, ContextSettings()) if context is None else context
        hidden = [nn.Linear(width, width), nn.GELU()] if settings.predictor_layers == 2 else []
        self.predictor = nn.Sequential(*hidden, nn.Linear(width, target_width))

    def forward(self, frames: Tensor, masked: Tensor, valid: Tensor) -> Tensor:
        """`frames[B,T,width]` to `[B,T,target_width]`. `masked[B,T]` is from `mask.draw`, and padding is not `valid`.

        Every frame is predicted. Picking out the masked ones saves next to nothing, and means waiting for a GPU.
        """
        return self.predictor(self.context(self.mask(frames, masked, valid), valid))
