"""How today's settings relate to those in the config.yaml and the stage fingerprints of a run of format 1."""

import copy
from pathlib import Path
from typing import Any

from pmam_plugin.config.run_settings import Config
from pmam_plugin.errors import InputError

Tree = dict[str, Any]

CONFIG_FORMAT = 2  # of a run's config.yaml. Format 1 had no `format` key, and no `data` block.

# Each setting that format 1 did not have, with the value that does what format 1 did.
_AUGMENT = {"mixup_pairing": "alike", "warp_shape": "half_sine", "mel_edges": False}
_PHASE = {"warmup_start": 0, "decay_strength": 1.5}
_SELECTION = {"score": "psds1", "margin": 1.0, "threshold": 0.5, "threshold_weight": 0, "try_without_clip_score": False}
ADDED_SINCE_FORMAT_1: dict[str, Any] = {
    "max_unlabelled_hours": None,
    "crops": False,
    "student_continues": False,
    "self_training_rounds": 1,
    "model.pmam.frequency_pooling": "attention",
    "model.pmam.tagging_heads": None,
    "model.pmam.projection": "always",
    "model.pmam.padding": "masked",
    "model.pmam.local_windows.layout": "flush",
    **{f"{group}.augment.{key}": value for group in ("pretrain", "finetune") for key, value in _AUGMENT.items()},
    **{
        f"{group}.{key}": value
        for group in ("pretrain", "finetune.head", "finetune.full")
        for key, value in _PHASE.items()
    },
    "pretrain.later_rounds": "continue",
    "pretrain.head_rate": None,
    "pretrain.split_shares": {},
    "pretrain.held_out_clips": 0,
    "pretrain.tagging_target": "linear_softmax",
    "pretrain.lora.weight_decay": None,
    "finetune.full.layer_decay": 1,
    "finetune.classifier_bias": None,
    "finetune.classifiers_include_pooling": False,
    "finetune.training_mode": False,
    "finetune.weak_consistency_target": "pooled",
    "finetune.round_offsets_up": False,
    "finetune.self_training_from": None,
    "decode.overlap": 0.5,
    "postprocess.*.candidates": {},
    "selection": _SELECTION,
    "runtime.speedups": True,
}
_NOT_SETTINGS = ("format", "pretrained", "choices")
_FORMAT_1_GROUPS = {"seed", "classes", "max_clips", "embeddings", "start_from", "model", "mixtures", "pretrain",
                    "finetune", "decode", "postprocess", "report", "runtime"}  # fmt: skip


def is_stored_config(tree: Tree) -> bool:
    """Whether a run wrote these settings, in which case they are complete."""
    return "format" in tree or tree.keys() - {"data"} == _FORMAT_1_GROUPS


def migrated(tree: Tree, path: Path) -> Tree:
    """Settings that do today what those in a run's config.yaml did."""
    settings = {key: copy.deepcopy(value) for key, value in tree.items() if key not in _NOT_SETTINGS}
    if tree.get("format", 1) not in range(1, CONFIG_FORMAT + 1):
        raise InputError(f"{path}: format {tree['format']} needs a newer pmam_plugin; this one reads {CONFIG_FORMAT}.")
    for key, value in ADDED_SINCE_FORMAT_1.items():
        *parents, name = key.split(".")
        for group in _groups_at(settings, parents):
            group.setdefault(name, copy.deepcopy(value))
    return settings


def fingerprinted(config: Config) -> Tree:
    """The settings for stages' fingerprints. A later one is left out while it does what format 1 did."""
    tree = config.model_dump()
    for key, value in ADDED_SINCE_FORMAT_1.items():
        *parents, name = key.split(".")
        for group in _groups_at(tree, parents):
            if name in group and group[name] == value:
                del group[name]
    return tree


def _groups_at(tree: Tree, path: list[str]) -> list[Tree]:
    """`*` stands for every entry of a mapping, and `pmam` or `crnn` for a model of that architecture."""
    if not path:
        return [tree]
    first, *rest = path
    if first == tree.get("architecture"):
        return _groups_at(tree, rest)
    inner = tree.values() if first == "*" else [tree.get(first)]
    return [group for entry in inner if isinstance(entry, dict) for group in _groups_at(entry, rest)]
