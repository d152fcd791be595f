"""What one training step sees."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ALONG_TIME = ("valid", "strong", "pseudo", "embeddings", "judged", "mel")
# What a sum of two clips has if either clip has it, and what it has only if both do.
_OF_EITHER = ("valid", "strong", "weak", "pseudo", "self_labelled", "tagged_elsewhere")
_OF_BOTH = ("class_mask", "has_strong", "has_weak", "judged")


class Batch(NamedTuple):
    """B clips of N samples and T frames, with C classes and K prototypes. A row's position means nothing."""

    audio: Tensor  # [B,N]
    valid: Tensor  # [B,T], false on padding
    strong: Tensor  # [B,T,C]
    weak: Tensor  # [B,C]
    class_mask: Tensor  # [B,C], the classes that the clip's dataset annotates
    has_strong: Tensor  # [B], true if the corpus gives the clip strong labels
    has_weak: Tensor  # [B], true for strongly labelled clips too
    pseudo: Tensor | None = None  # [B,T,K]
    embeddings: Tensor | None = None  # [B,S,D], a backbone's stored output
    tokens: Tensor | None = None  # [B,P,D], the stored output of its frozen blocks
    judged: Tensor | None = None  # [B,T,C], 1 where `strong` is known and 0 where not; None if it is known everywhere
    self_labelled: Tensor | None = None  # [B], true if a model filled `strong` in; None if it did for no clip
    # [B,C], the chance that the clip has a tag only because another part of its recording holds the class.
    # None if every tagged recording is one clip.
    tagged_elsewhere: Tensor | None = None
    mel: Tensor | None = None  # [B,M,bands], which a trunk's `prepare` adds

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of all those batches, which have the same fields."""
        return cls._make(None if fields[0] is None else torch.cat(fields) for fields in zip(*batches, strict=True))

    @property
    def has_frame_targets(self) -> Tensor:
        """`[B]`: the clips whose `strong` counts in the loss, whether it is the corpus's or a model's."""
        return self.has_strong if self.self_labelled is None else self.has_strong | self.self_labelled

    @property
    def weak_is_known(self) -> Tensor:
        """`[B,C]`: false where a class was not found, but some of the clip was not judged."""
        if self.judged is None:
            return self.class_mask
        return self.class_mask & ((self.weak > 0) | (self.judged.amin(1) > 0))

    def map_sequences(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply one change to everything but the audio that runs along time."""
        fields = {name: getattr(self, name) for name in _ALONG_TIME}
        return self._replace(**{name: change(field) for name, field in fields.items() if field is not None})

    def with_labels_of(self, other: "Batch") -> "Batch":
        """With the labels of the sum of each clip and that row of `other`. The audio and the features stay."""
        fields = {
            name: combine(getattr(self, name), getattr(other, name))
            for combine, names in ((torch.maximum, _OF_EITHER), (torch.minimum, _OF_BOTH))
            for name in names
            if getattr(self, name) is not None
        }
        if "judged" in fields:  # a class is known to be there if one part has it, and absent only if both lack it
            fields["judged"] = fields["judged"].maximum(fields["strong"] > 0)
        return self._replace(**fields)

    def rows(self, rows: slice | list[int]) -> "Batch":
        """Some of the clips."""
        return Batch._make(None if field is None else field[rows] for field in self)

    def to(self, device: torch.device) -> "Batch":
        """The same batch on that device."""
        return Batch._make(None if field is None else field.to(device, non_blocking=True) for field in self)
