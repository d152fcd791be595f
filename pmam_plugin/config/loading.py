"""From a preset or a file, plus KEY=VALUE overrides, to a `Config`."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from pmam_plugin.config.model import CrnnSettings
from pmam_plugin.config.run_settings import Config
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.files import read_text

PRESETS = Path(__file__).parent.parent / "presets"
Tree = dict[str, Any]


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_yaml(path: Path) -> Tree:
    content = _parse(read_text(path), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form 'key: value'.")
    return content


def load_config(source: str | Path, overrides: Sequence[str] = (), *, fast_dev_run: bool = False) -> Config:
    """Read a preset or a YAML file. An override such as `pretrain.iterations=0` replaces that key's value."""
    layers, tree = _read_with_parents(str(source), Path(), ()), Config().model_dump()
    if any(isinstance(layer.get("model"), dict) and layer["model"].get("architecture") == "crnn" for layer in layers):
        tree["model"] = CrnnSettings().model_dump()
    tree = functools.reduce(_merge, layers, tree)
    for override in overrides:
        _override(tree, override)
    config = _validate(tree, source)
    return _validate(_shorten(config), source) if fast_dev_run else config


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from error


def _read_with_parents(source: str, folder: Path, children: tuple[Path, ...]) -> list[Tree]:
    """Layers of settings, each of which overrides those before it."""
    path = (PRESETS / f"{source}.yaml" if source in preset_names() else folder / source).resolve()
    if not path.is_file():
        raise InputError(f"'{source}' is neither a preset nor a file. {suggestion(source, preset_names())}")
    if path in children:
        raise InputError(f"{path}: extends itself.")
    tree = read_yaml(path)
    tree.pop("data", None)  # one file may serve as both --config and --data
    parents = tree.pop("extends", None) or []
    inherited = [
        layer
        for parent in (parents if isinstance(parents, list) else [parents])
        for layer in _read_with_parents(str(parent), path.parent, (*children, path))
    ]
    return [*inherited, tree]


def _merge(base: Tree, changes: Tree) -> Tree:
    """Mappings merge key by key, except that an empty one clears."""
    merged = dict(base)
    for key, value in changes.items():
        nested = value and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged


def _override(tree: Tree, override: str) -> None:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"'{override}' is not of the form KEY=VALUE.")
    *parents, leaf = key.strip().split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree.update(_merge(tree, {leaf: _parse(value, override)}))


def _shorten(config: Config) -> Tree:
    """The same model and stages, with two steps each on a handful of clips."""
    two_steps = {"epochs": 1, "steps_per_epoch": 2}
    prototypes = {"sample_frames": 2000, "max_iterations": 2}
    phases = {name: two_steps for name in ("head", "full") if getattr(config.finetune, name).epochs}
    batch = {split: min(size, 1) for split, size in config.finetune.batch}
    changes = {
        "max_clips": 2,
        "pretrain": {**two_steps, "batch_size": 2, "prototypes": prototypes},
        "finetune": {**phases, "batch": batch},
    }
    return _merge(config.model_dump(), changes)


def _validate(tree: Tree, source: str | Path) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        key = re.sub(r"^model\.(pmam|crnn)\b", "model", ".".join(map(str, fault["loc"]))) or "settings"
        if fault["type"] == "extra_forbidden":
            raise InputError(f"{source}: there is no setting '{key}'. {_suggest_key(key, fault['input'])}") from None
        raise InputError(f"{source}: {key}: {fault['msg'].removeprefix('Value error, ')}.") from None


def _suggest_key(key: str, value: object) -> str:
    while isinstance(value, dict) and len(value) == 1:  # the fault may be in the first word of a longer key
        [(word, value)] = value.items()
        key = f"{key}.{word}"
    known = list(setting_keys(Config))
    if key in known:
        return "It belongs to the other model.architecture."
    misplaced = [name for name in known if name.endswith(f".{key}")]
    return f"Did you mean '{misplaced[0]}'?" if misplaced else suggestion(key, known)


def setting_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        entries = [f"{name}.{entry}" for entry in field.default] if isinstance(field.default, dict) else [name]
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                for entry in entries:
                    yield from setting_keys(kind, f"{prefix}{entry}.")
