"""What a backbone must offer."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.front_ends import FrontEnd


class Backbone(nn.Module):
    """A front end and the layers after it. They are called apart, so that augmentation fits in between.

    The constructor builds the architecture alone and never uses the network. Pass its keywords on to this one:
    a saved model is rebuilt from them.
    """

    front_end: FrontEnd
    width: int
    frequency_patches = 1
    max_seconds = float("inf")
    reads_files = False  # true if its output comes with the batch, from the baseline's embedding files

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        """Build with pretrained weights. This default is for backbones that are trained from scratch."""
        if weights is not None:
            raise InputError(f"{weights}: the {cls.__name__} backbone takes no weights.")
        return cls(**options)

    def layer_groups(self) -> Sequence[nn.Module]:
        """The blocks from first to last. LoRA and the higher learning rate go to the last ones."""
        return []

    def forward(self, mel: Tensor) -> Tensor:
        """`mel[B,M,bands]` to `[B,S,D]`, or `[B,S,frequency_patches,D]`. The S steps cover the clip evenly."""
        raise NotImplementedError

    def frames_and_tagging_input(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """The frames, and the features of the same layout that the tagging branch pools."""
        frames = self(mel)
        return frames, frames

    def embed(self, audio: Tensor) -> Tensor:
        """`audio[B,N]` to frame embeddings `[B,S,D]`."""
        return self.embed_mel(self.front_end(audio))

    def embed_mel(self, mel: Tensor) -> Tensor:
        frames = self(mel)
        return frames.mean(2) if frames.ndim == 4 else frames

    def check_clip_length(self, seconds: float) -> None:
        if not 1 <= seconds <= self.max_seconds:
            raise InputError(
                f"audio_max_len is {seconds:g} s, but this backbone takes from 1 to {self.max_seconds:g} s "
                "at a time. Longer recordings are cut to that length."
            )
