"""From settings to networks."""

from collections.abc import Sequence

from torch import nn

from pmam_plugin.config.model import CrnnSettings, PmamSettings
from pmam_plugin.models.backbones import Backbone, load_backbone
from pmam_plugin.models.crnn import Crnn, CrnnTrunk
from pmam_plugin.models.network import Network, Trunk
from pmam_plugin.models.pmam import Pmam, PmamTrunk


def build_trunk(
    settings: PmamSettings | CrnnSettings, clip_seconds: float = 10, backbone: Backbone | None = None
) -> Trunk:
    """Without a `backbone`, the one that the settings name is loaded with its pretrained weights."""
    if backbone is None:
        backbone = load_backbone(settings.backbone)
    if isinstance(settings, CrnnSettings):
        return CrnnTrunk(settings, clip_seconds, backbone)
    return PmamTrunk(settings, clip_seconds, backbone)


def add_heads(trunk: Trunk, classes: Sequence[str], frame_bias: float | None = None) -> Network:
    """A network of that trunk, with new classifiers for the `classes`. That of the frames starts at `frame_bias`."""
    assert isinstance(trunk, CrnnTrunk | PmamTrunk)
    network = Crnn(trunk, classes) if isinstance(trunk, CrnnTrunk) else Pmam(trunk, classes)
    if frame_bias is not None:
        nn.init.constant_(network.get_parameter("heads.frames.bias"), frame_bias)
    return network
