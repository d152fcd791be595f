"""The first stage: the trunk before any training of this run."""

from functools import partial
from pathlib import Path
from typing import Any

from pmam_plugin.config import Config
from pmam_plugin.config.migration import fingerprinted
from pmam_plugin.config.model import NetworkSettings
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import POSTPROCESSORS
from pmam_plugin.files import TRUNK, content_fingerprint, fingerprint
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.building import build_trunk
from pmam_plugin.models.cnn import CNNS
from pmam_plugin.models.context import CONTEXT_NETWORKS
from pmam_plugin.models.storage import DESCRIPTION, WEIGHTS, load_trunk, save_model
from pmam_plugin.pipeline.store.stage import RunFolder, Stage
from pmam_plugin.prediction import Detector


def initial_trunk(folder: RunFolder, config: Config, clip_seconds: float) -> Stage:
    """The stage that holds a new trunk on the backbone's pretrained weights, or the trunk of `start_from`."""
    if config.start_from and not (config.start_from / TRUNK / DESCRIPTION).exists():
        raise InputError(f"{config.start_from}: not a finished run; it has no {TRUNK} folder.")
    model = _trunk_fingerprint(config.start_from / TRUNK) if config.start_from else model_inputs(config)
    settings = load_trunk(config.start_from / TRUNK).settings if config.start_from else config.model
    inputs = {"model": model, "clip_seconds": float(clip_seconds), **network_code(settings)}
    return folder.stage("initial", inputs, partial(_on_main, folder, config, clip_seconds))


def network_code(settings: NetworkSettings) -> dict[str, str]:
    """For a fingerprint: digests of the network's parts that come from other packages."""
    code = BACKBONES.plugin_code(settings.backbone.name)
    if settings.cnn:
        code |= CNNS.plugin_code(settings.cnn.name)
    if settings.architecture == "pmam":
        code |= CONTEXT_NETWORKS.plugin_code(settings.context.name)
    return code


def detector_code(detector: Detector) -> dict[str, str]:
    """Likewise, of a detector's networks and filters."""
    methods = {one.method for chosen in detector.postprocessing.values() for one in chosen.filters.values()}
    code = POSTPROCESSORS.plugin_code(*methods)
    for member in detector.members:
        code |= network_code(member.model.trunk.settings)
    return code


def _trunk_fingerprint(folder: Path) -> str:
    """Of the network, and not of the notes beside it."""
    return fingerprint([content_fingerprint(folder / name) for name in (DESCRIPTION, WEIGHTS)])


def model_inputs(config: Config) -> dict[str, Any]:
    """The model's settings, as they go into a fingerprint."""
    settings = fingerprinted(config)["model"]
    backbone = _with_weights_by_content(settings["backbone"])
    return settings | {"backbone": backbone | {"options": _with_weights_by_content(backbone["options"])}}


def _with_weights_by_content(settings: dict[str, Any]) -> dict[str, Any]:
    """A file of weights counts by what is in it, and not by where it is."""
    paths = {key: Path(value) for key, value in settings.items() if key.endswith("weights") and value}
    return settings | {key: content_fingerprint(path) for key, path in paths.items() if path.exists()}


def _on_main(run_folder: RunFolder, config: Config, clip_seconds: float, folder: Path) -> None:
    run_folder.cluster.on_main(partial(_save_trunk, config, clip_seconds, folder / TRUNK))


def _save_trunk(config: Config, clip_seconds: float, folder: Path) -> None:
    trunk = load_trunk(config.start_from / TRUNK) if config.start_from else build_trunk(config.model, clip_seconds)
    if trunk.clip_seconds != clip_seconds:
        raise InputError(f"{config.start_from}: was pretrained with audio_max_len {trunk.clip_seconds:g}.")
    save_model(trunk, folder)
