"""A backbone whose output is read from the baseline's HDF5 files."""

from torch import Tensor

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.front_ends import KaldiMel


class Stored(Backbone):
    """It has no layers. Its front end serves the CNN branch."""

    def __init__(self, width: int = 768) -> None:
        super().__init__(width=width)
        self.width = width
        self.front_end = KaldiMel()

    def forward(self, mel: Tensor) -> Tensor:
        raise InputError("This model was trained on stored embeddings. It can only score clips that have them.")
