"""Models on disk: a folder with JSON and safetensors, which loads with no network and no pickle."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from pmam_plugin import __version__
from pmam_plugin.config.settings import ModelSettings
from pmam_plugin.errors import InputError
from pmam_plugin.files import read_versioned, replacing, write_json
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.pmam import Pmam, Trunk

MODEL_FORMAT = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"


def save_weights(module: nn.Module, path: Path, metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as draft:
        save_file({name: value.contiguous() for name, value in module.state_dict().items()}, draft, metadata)


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{path}: missing, damaged or from another model: {str(error)[:300]}") from error


def describe_model(model: Trunk | Pmam) -> dict[str, Any]:
    trunk = model if isinstance(model, Trunk) else model.trunk
    settings = trunk.settings.model_dump(mode="json")
    # The options rebuild the architecture; where its first weights came from no longer matters.
    settings["backbone"] |= {"options": trunk.backbone.options, "weights": None}
    return {
        "format": MODEL_FORMAT,
        "written_by": __version__,
        "architecture": "trunk" if model is trunk else "pmam",
        "classes": list(model.classes) if isinstance(model, Pmam) else None,
        "clip_seconds": trunk.clip_seconds,
        "settings": settings,
    }


def build_model(description: dict[str, Any]) -> Trunk | Pmam:
    """The architecture alone, for weights to be loaded into."""
    settings = ModelSettings.model_validate(description["settings"])
    backbone = BACKBONES[settings.backbone.name](**settings.backbone.options)
    trunk = Trunk(settings, description["clip_seconds"], backbone)
    return trunk if description["architecture"] == "trunk" else Pmam(trunk, description["classes"])


def save_model(model: Trunk | Pmam, folder: Path) -> None:
    save_weights(model, folder / WEIGHTS)
    write_json(folder / DESCRIPTION, describe_model(model))


def _load(folder: Path) -> Trunk | Pmam:
    model = build_model(read_versioned(folder / DESCRIPTION, MODEL_FORMAT))
    load_weights(model, folder / WEIGHTS)
    return model


def load_trunk(folder: Path) -> Trunk:
    model = _load(folder)
    return model if isinstance(model, Trunk) else model.trunk


def load_model(folder: Path) -> Pmam:
    model = _load(folder)
    if isinstance(model, Trunk):
        raise InputError(f"{folder}: a pretrained trunk, which has no classifier yet. Fine-tune it first.")
    return model
