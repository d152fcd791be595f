"""From settings to networks."""

import functools
import logging
from collections.abc import Sequence

from torch import nn

from pmam_plugin.config.model import CrnnSettings, LinearSettings, NetworkSettings
from pmam_plugin.models.backbones import Backbone, load_backbone
from pmam_plugin.models.crnn import Crnn, CrnnTrunk
from pmam_plugin.models.linear import LinearNetwork, LinearTrunk
from pmam_plugin.models.network import Network, Trunk
from pmam_plugin.models.pmam import Pmam, PmamTrunk

log = logging.getLogger(__name__)

_NETWORKS: dict[str, type[Network]] = {"pmam": Pmam, "crnn": Crnn, "linear": LinearNetwork}


def build_trunk(settings: NetworkSettings, clip_seconds: float = 10, backbone: Backbone | None = None) -> Trunk:
    """Without a `backbone`, the one that the settings name is loaded with its pretrained weights."""
    if backbone is None:
        backbone = load_backbone(settings.backbone)
    _state_licence(backbone.licence)
    if isinstance(settings, CrnnSettings):
        return CrnnTrunk(settings, clip_seconds, backbone)
    if isinstance(settings, LinearSettings):
        return LinearTrunk(settings, clip_seconds, backbone)
    return PmamTrunk(settings, clip_seconds, backbone)


def add_heads(trunk: Trunk, classes: Sequence[str], frame_bias: float | None = None) -> Network:
    """A network of that trunk, with new classifiers for the `classes`. That of the frames starts at `frame_bias`."""
    network = _NETWORKS[trunk.settings.architecture](trunk, classes)
    if frame_bias is not None:
        nn.init.constant_(network.get_parameter("heads.frames.bias"), frame_bias)
    return network


@functools.cache
def _state_licence(licence: str | None) -> None:
    """Once, however often the network is built."""
    if licence:
        log.info("%s", licence)
