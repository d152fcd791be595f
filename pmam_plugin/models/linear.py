"""A linear classifier on a backbone's frames: PretrainedSED's detectors (Schmid et al., arXiv 2409.09546)."""

from collections.abc import Sequence

from torch import Tensor

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.model import LinearSettings
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.network import Detection, Network, Trunk


class LinearTrunk(Trunk):
    """The backbone alone, whose embeddings are pooled to the frames."""

    pads_last_window = True

    def __init__(self, settings: LinearSettings, clip_seconds: float, backbone: Backbone) -> None:
        sample_rate = backbone.front_end.sample_rate
        frames = round(clip_seconds / settings.frame_length)
        grid = FrameGrid(sample_rate, round(settings.frame_length * sample_rate), frames)
        super().__init__(settings, clip_seconds, backbone, grid, embedding_steps=frames)
        self.embedder = backbone


class LinearNetwork(Network):
    """It detects, and is not trained here."""

    def __init__(self, trunk: LinearTrunk, classes: Sequence[str]) -> None:
        super().__init__(trunk, classes, frames=trunk.backbone.width)

    def _detect(self, mel: Tensor | None, valid: Tensor, embeddings: Tensor | None) -> Detection:
        assert embeddings is not None
        return Detection(self.classify("frames", embeddings))
