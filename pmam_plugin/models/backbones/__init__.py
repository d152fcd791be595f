"""Pretrained encoders, by name."""

import inspect

from pmam_plugin.config.model import BackboneSettings
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.models.backbones.ast import Ast
from pmam_plugin.models.backbones.atst import Atst
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.backbones.beats import Beats
from pmam_plugin.models.backbones.birdnet import Birdnet
from pmam_plugin.models.backbones.efficientnet import EfficientNet
from pmam_plugin.models.backbones.passt import Passt
from pmam_plugin.models.backbones.stored import Stored
from pmam_plugin.models.backbones.tiny import Tiny
from pmam_plugin.models.backbones.whisper import Whisper
from pmam_plugin.models.backbones.whisper_resnet import WhisperResnet
from pmam_plugin.registry import Registry

__all__ = ["BACKBONES", "Backbone", "load_backbone"]

BACKBONES: Registry[type[Backbone]] = Registry(
    "backbones",
    passt=Passt,
    atst=Atst,
    whisper=Whisper,
    whisper_resnet=WhisperResnet,
    ast=Ast,
    beats=Beats,
    stored=Stored,
    tiny=Tiny,
    efficientnet=EfficientNet,
    birdnet=Birdnet,
)


def load_backbone(settings: BackboneSettings) -> Backbone:
    """The backbone that the settings name, with its pretrained weights."""
    kind = BACKBONES[settings.name]
    known = inspect.signature(kind).parameters
    for option in settings.options:
        if option not in known:
            raise InputError(f"The {settings.name} backbone has no option '{option}'. {suggestion(option, known)}")
    return kind.pretrained(settings.weights, **settings.options)
