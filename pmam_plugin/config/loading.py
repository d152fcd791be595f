"""From a preset or a file, plus KEY=VALUE overrides, to a `Config`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml
from pydantic import BaseModel, ValidationError

from pmam_plugin.config.common import Tree, flattened
from pmam_plugin.config.migration import is_stored_config, migrated
from pmam_plugin.config.model import CrnnSettings, PmamSettings
from pmam_plugin.config.run_settings import Config
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.files import read_text

PRESETS = Path(__file__).parent.parent / "presets"


def preset_names() -> list[str]:
    """The presets that come with the package."""
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_yaml(path: Path) -> Tree:
    """A YAML file that holds a mapping. None of it is run."""
    content = _parse(read_text(path), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form 'key: value'.")
    return content


class _Layer(NamedTuple):
    """The settings of one file."""

    tree: Tree
    is_preset: bool = False
    is_complete: bool = False  # it replaces the layers before it


def load_config(source: str | Path, overrides: Sequence[str] = (), *, fast_dev_run: bool = False) -> Config:
    """Read a preset or a YAML file, and check every setting.

    Args:
        source: A preset's name, such as `small`, or the path of a YAML file.
        overrides: Lines such as `pretrain.iterations=0`, with YAML values. They win over the file.
        fast_dev_run: Keep the model and the stages, but give each two steps on a handful of clips.

    Example:
        >>> load_config("small", ["seed=1"]).seed
        1
    """
    layers = _read_with_parents(str(source), Path(), ())
    layers += [_Layer(_override_tree(override)) for override in overrides]
    named = [_architecture(layer.tree) for layer in layers]
    architecture = next(filter(None, reversed(named)), "pmam")
    network = (CrnnSettings() if architecture == "crnn" else PmamSettings()).model_dump()
    tree = Config().model_dump() | {"model": network}
    current = "pmam"
    for layer, own in zip(layers, named, strict=True):
        tree = layer.tree if layer.is_complete else _merge(tree, layer.tree)
        current = own or current
        if (layer.is_preset or layer.is_complete) and current != architecture:  # its network is of the other kind
            tree = tree | {"model": network}
    by_hand = frozenset(key for layer in layers if not layer.is_preset for key, _ in flattened(layer.tree))
    config = _validate(tree, by_hand, source)
    return _validate(_merge(config.model_dump(), _shortening(config)), by_hand, source) if fast_dev_run else config


def partner_of(config: Config) -> Config | None:
    """The settings of the second system that `config.partner` describes, if there is one."""
    if not config.partner:
        return None
    tree = dict(config.partner)
    source = tree.pop("extends", None)
    if not isinstance(source, str):
        raise InputError("partner.extends must name the second system's preset or file. partner={} turns it off.")
    tree |= config.model_dump(mode="json", include={"seed", "classes", "max_clips", "runtime"})
    partner = load_config(source, [f"{key}={json.dumps(value)}" for key, value in tree.items()])
    if partner.partner or partner.start_from or partner.finetune.self_training_from:
        raise InputError(f"{source}: a partner cannot have a partner, start_from or self_training_from of its own.")
    return partner


def with_defaults(config: Config, values: Mapping[str, Any], origin: object = "derived settings") -> Config:
    """`config` with these values, by dotted key, wherever the user gave none. `origin` is blamed for a bad one."""
    tree = config.model_dump()
    for key, value in values.items():
        if not config.is_given_by_hand(key):
            tree = _merge(tree, _nested(key, value))
    return _validate(tree, config.by_hand, origin)


def _architecture(tree: Tree) -> str | None:
    return tree["model"].get("architecture") if isinstance(tree.get("model"), dict) else None


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from error


def _read_with_parents(source: str, folder: Path, children: tuple[Path, ...]) -> list[_Layer]:
    """Layers of settings, each of which overrides those before it."""
    path = (PRESETS / f"{source}.yaml" if source in preset_names() else folder / source).resolve()
    if not path.is_file():
        raise InputError(f"'{source}' is neither a preset nor a file. {suggestion(source, preset_names())}")
    if path in children:
        raise InputError(f"{path}: extends itself.")
    tree = read_yaml(path)
    tree.pop("data", None)  # one file may serve as both --config and --data
    if is_stored_config(tree):
        return [_Layer(migrated(tree, path), is_complete=True)]
    parents = tree.pop("extends", None) or []
    inherited = [
        layer
        for parent in (parents if isinstance(parents, list) else [parents])
        for layer in _read_with_parents(str(parent), path.parent, (*children, path))
    ]
    return [*inherited, _Layer(tree, is_preset=path.is_relative_to(PRESETS.resolve()))]


def _merge(base: Tree, changes: Tree) -> Tree:
    """Mappings merge key by key, except that an empty one clears."""
    merged = dict(base)
    for key, value in changes.items():
        nested = value and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged


def _override_tree(override: str) -> Tree:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"'{override}' is not of the form KEY=VALUE.")
    return _nested(key.strip(), _parse(value, override))


def _nested(key: str, value: object) -> Tree:
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _shortening(config: Config) -> Tree:
    """The changes that keep the model and the stages, with two steps each on a handful of clips."""
    two_steps = {"epochs": 1, "steps_per_epoch": 2}
    prototypes = {"sample_frames": 2000, "max_iterations": 2}
    phases = {name: two_steps for name in ("head", "full") if getattr(config.finetune, name).epochs}
    batch = {split: min(size, 1) for split, size in config.finetune.batch}
    changes: Tree = {
        "max_clips": config.max_clips if config.is_given_by_hand("max_clips") else 2,
        "pretrain": {**two_steps, "batch_size": 2, "prototypes": prototypes},
        "finetune": {**phases, "batch": batch},
    }
    if partner := partner_of(config):
        changes["partner"] = _shortening(partner)
    return changes


def _validate(tree: Tree, by_hand: frozenset[str], source: object) -> Config:
    try:
        return Config.model_validate(tree | {"by_hand": by_hand})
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
    """The dotted key of every setting and group of settings in `model`."""
    for name, field in model.model_fields.items():
        if field.exclude:
            continue
        yield prefix + name
        entries = [f"{name}.{entry}" for entry in field.default] if isinstance(field.default, dict) else [name]
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                for entry in entries:
                    yield from setting_keys(kind, f"{prefix}{entry}.")
