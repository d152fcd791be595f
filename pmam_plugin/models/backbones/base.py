"""What a backbone must offer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.front_ends import FrontEnd


class BackboneOutput(NamedTuple):
    """Both are `[B,S,D]`, or `[B,S,frequency_patches,D]`."""

    frames: Tensor
    for_tagging: Tensor


class Backbone(nn.Module):
    """A front end and the layers after it. They are called apart, so that augmentation fits in between.

    A subclass sets `front_end` and `width`, and defines `forward`. Its constructor builds the architecture alone and
    downloads nothing. Pass its keywords on to this one: a saved model is rebuilt from them.
    """

    front_end: FrontEnd
    width: int
    frequency_patches = 1
    min_seconds = 1.0  # the shortest clip that it takes
    max_seconds = float("inf")
    clip_seconds: float | None = None  # the length that it was trained on, for data that names none
    has_free_band = False  # whether a run chooses its front end's options from the data
    licence: str | None = None  # a sentence for users, if its weights restrict what they may do
    revision = 0  # raised when it comes to train differently, so that stored stages are done again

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
        """The blocks from first to last. LoRA and the higher learning rates go to the last ones."""
        return []

    def final_norm(self) -> nn.Module | None:
        """The norm after the last block, if there is one. It learns whenever that block does."""
        return None

    def forward(self, mel: Tensor) -> Tensor:
        """`mel[B,M,bands]` to `[B,S,D]`, or `[B,S,frequency_patches,D]`. The S steps cover the clip evenly."""
        raise NotImplementedError

    def frames_and_tagging_input(self, mel: Tensor) -> BackboneOutput:
        """What `forward` gives, and the features that the tagging branch pools."""
        frames = self(mel)
        return BackboneOutput(frames, frames)

    def window_features(self, windows: Tensor) -> Tensor:
        """Local `windows[W,B,M,bands]` to `[W*B,S,...]`. The steps cover each one's first `mel_frames_covered(M)`."""
        return self(windows.flatten(0, 1))

    def mel_frames_covered(self, mel_frames: int) -> int:
        """How much of a local window of that length its features stand for."""
        return mel_frames

    def embed(self, audio: Tensor) -> Tensor:
        """`audio[B,N]` to frame embeddings `[B,S,D]`."""
        return self.embed_mel(self.front_end(audio))

    def embed_mel(self, mel: Tensor) -> Tensor:
        """`mel[B,M,bands]` to frame embeddings `[B,S,D]`."""
        frames = self(mel)
        return frames.mean(2) if frames.ndim == 4 else frames

    def settle(self, precision: str) -> None:
        """The model is loaded for detection, so a faster form of its weights may be kept while they are unchanged."""

    def check_clip_length(self, seconds: float) -> None:
        """Refuse clips that are too short or too long for this backbone."""
        if not self.min_seconds <= seconds <= self.max_seconds:
            raise InputError(
                f"audio_max_len is {seconds:g} s, but this backbone takes from {self.min_seconds:g} to "
                f"{self.max_seconds:g} s at a time. Longer recordings are cut to that length."
            )


def check_options(source: str, options: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """Refuse `options` that differ from what the pretrained weights in `source` have `fixed`."""
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise InputError(f"{source}: its weights have {name} = {value}, so that option cannot be {options[name]}.")


def layers_to_keep(source: str, options: Mapping[str, Any], available: int) -> int:
    """The `layers` option, which by default keeps all that the weights in `source` have."""
    layers = options.get("layers", available)
    if layers not in range(1, available + 1):
        raise InputError(f"{source}: has {available} layers, so layers cannot be {layers}.")
    return layers
