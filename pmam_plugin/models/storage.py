"""Models on disk: a folder with JSON and safetensors, which loads with no network and no pickle."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from pmam_plugin.config.model import NetworkSettings
from pmam_plugin.errors import InputError
from pmam_plugin.files import describing, read_versioned, replacing, write_json
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.network import Network, Trunk
from pmam_plugin.version import __version__

MODEL_FORMAT = 3  # 3 added the licence, the linear architecture and backbones that earlier releases lack
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
_SETTINGS: TypeAdapter[NetworkSettings] = TypeAdapter(Annotated[NetworkSettings, Field(discriminator="architecture")])


def copy_state(module: nn.Module) -> dict[str, Tensor]:
    """A module's state on the CPU. No two tensors share memory, which safetensors refuses and a GRU's and BEATs' do."""
    return {name: value.to("cpu", copy=True).contiguous() for name, value in module.state_dict().items()}


def save_state(state: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write what `copy_state` gave as safetensors, whole or not at all, with a digest of it."""
    with replacing(path) as draft:
        draft.write_bytes(save(state, {**(metadata or {}), "digest": _digest(state)}))


def save_weights(module: nn.Module, path: Path) -> None:
    """Write a module's state, for `load_weights`."""
    save_state(copy_state(module), path)


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a file from `save_weights`. Files of format 1 have no digest to hold them against."""
    try:
        with safe_open(path, "pt") as file:
            digest = (file.metadata() or {}).get("digest")
        state = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: missing, damaged or from another model: {str(error)[:300]}") from error
    if digest not in (None, _digest(state)):
        raise InputError(f"{path}: damaged. Its weights are not those that were saved.")
    return state


def weights_are_intact(path: Path) -> bool:
    """Whether `read_weights` would take the file."""
    try:
        read_weights(path)
    except InputError:
        return False
    return True


def load_weights(module: nn.Module, path: Path) -> None:
    """Load a file from `save_weights`, which must fit the module exactly."""
    try:
        module.load_state_dict(read_weights(path))
    except RuntimeError as error:
        raise InputError(f"{path}: missing, damaged or from another model: {str(error)[:300]}") from error


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """Of those tensors' bytes, in that order."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest(state: dict[str, Tensor]) -> str:
    return weights_digest(state[name] for name in sorted(state))


def describe_model(model: Trunk | Network) -> dict[str, Any]:
    """What model.json holds: all that `build_model` needs."""
    trunk = model if isinstance(model, Trunk) else model.trunk
    settings = trunk.settings.model_dump(mode="json")
    # The options rebuild the architecture; where its first weights came from no longer matters.
    settings["backbone"] |= {"options": trunk.backbone.options, "weights": None}
    return {
        "format": MODEL_FORMAT,
        "written_by": __version__,
        "classes": list(model.classes) if isinstance(model, Network) else None,
        "licence": trunk.backbone.licence,
        "clip_seconds": trunk.clip_seconds,
        "settings": settings,
    }


def build_model(description: dict[str, Any]) -> Trunk | Network:
    """The architecture alone, for weights to be loaded into."""
    settings = _SETTINGS.validate_python(description["settings"])
    options = settings.backbone.options
    # Format 2 added settings, whose defaults are what format 1 computed, and took BEATs' padded step away.
    if description["format"] == 1 and settings.backbone.name == "beats":
        options = options | {"padded_step": True}
    backbone = BACKBONES[settings.backbone.name](**options)
    trunk = build_trunk(settings, description["clip_seconds"], backbone)
    return trunk if description["classes"] is None else add_heads(trunk, description["classes"])


def save_model(model: Trunk | Network, folder: str | Path) -> None:
    """Write a trunk or a whole network into `folder`, as model.json and model.safetensors."""
    save_weights(model, Path(folder, WEIGHTS))
    write_json(Path(folder, DESCRIPTION), describe_model(model))


def _load(folder: Path) -> Trunk | Network:
    with describing(folder / DESCRIPTION):
        model = build_model(read_versioned(folder / DESCRIPTION, MODEL_FORMAT))
    load_weights(model, folder / WEIGHTS)
    return model


def load_trunk(folder: str | Path) -> Trunk:
    """The trunk in a `folder` such as `RUN/trunk`, or that of the network in one such as `RUN/model`."""
    model = _load(Path(folder))
    return model if isinstance(model, Trunk) else model.trunk


def load_model(folder: str | Path) -> Network:
    """The network in a `folder` such as `RUN/model`, on the CPU."""
    model = _load(Path(folder))
    if isinstance(model, Trunk):
        raise InputError(f"{folder}: a pretrained trunk, which has no classifier yet. Fine-tune it first.")
    return model
