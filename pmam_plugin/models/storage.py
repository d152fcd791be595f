"""Models on disk: a folder with JSON and safetensors, which loads with no network and no pickle."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from pmam_plugin.config.model import ModelSettings
from pmam_plugin.errors import InputError
from pmam_plugin.files import describing, read_versioned, replacing, write_json
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.network import Network, Trunk
from pmam_plugin.version import __version__

MODEL_FORMAT = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"


def save_weights(module: nn.Module, path: Path, metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as draft:
        # Copies, as safetensors refuses tensors that share memory, which a GRU's and BEATs' do.
        state = {name: value.to("cpu", copy=True).contiguous() for name, value in module.state_dict().items()}
        draft.write_bytes(save(state, metadata))


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{path}: missing, damaged or from another model: {str(error)[:300]}") from error


def describe_model(model: Trunk | Network) -> dict[str, Any]:
    trunk = model if isinstance(model, Trunk) else model.trunk
    settings = trunk.settings.model_dump(mode="json")
    # The options rebuild the architecture; where its first weights came from no longer matters.
    settings["backbone"] |= {"options": trunk.backbone.options, "weights": None}
    return {
        "format": MODEL_FORMAT,
        "written_by": __version__,
        "classes": list(model.classes) if isinstance(model, Network) else None,
        "clip_seconds": trunk.clip_seconds,
        "settings": settings,
    }


def build_model(description: dict[str, Any]) -> Trunk | Network:
    """The architecture alone, for weights to be loaded into."""
    settings: ModelSettings = TypeAdapter(ModelSettings).validate_python(description["settings"])
    backbone = BACKBONES[settings.backbone.name](**settings.backbone.options)
    trunk = build_trunk(settings, description["clip_seconds"], backbone)
    return trunk if description["classes"] is None else add_heads(trunk, description["classes"])


def save_model(model: Trunk | Network, folder: Path) -> None:
    save_weights(model, folder / WEIGHTS)
    write_json(folder / DESCRIPTION, describe_model(model))


def _load(folder: Path) -> Trunk | Network:
    with describing(folder / DESCRIPTION):
        model = build_model(read_versioned(folder / DESCRIPTION, MODEL_FORMAT))
    load_weights(model, folder / WEIGHTS)
    return model


def load_trunk(folder: Path) -> Trunk:
    model = _load(folder)
    return model if isinstance(model, Trunk) else model.trunk


def load_model(folder: Path) -> Network:
    model = _load(folder)
    if isinstance(model, Trunk):
        raise InputError(f"{folder}: a pretrained trunk, which has no classifier yet. Fine-tune it first.")
    return model
